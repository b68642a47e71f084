#pragma once

#include <cstdint>

#include "kernels/kernel_choices.h"
#include "kernels/op_arguments.h"

// Sizes and layouts of the GPU operations' workspace. Planning uses them too, so they need no CUDA.
namespace eagerpipe {

inline constexpr int64_t kMatmulWorkspaceBytes = 32 << 20;    // what NVIDIA advises for Hopper
inline constexpr int64_t kMaxPartialRows = 1024;              // of a sum over rows, before they are added up
inline constexpr int64_t kSummaryWorkspaceBytes = 256 << 10;  // for one task of `Summarize`

// For the path that an H100 takes, by formula.
int64_t AttentionWorkspaceBytes(const AttentionProblem& problem);

int64_t PlainAttentionWorkspaceBytes(const AttentionShape& shape);

// One slice's gradients of the keys, or of the values, before they are added to the cache's.
int64_t SliceKeyGradientBytes(const AttentionProblem& problem);

// The keys of one sample that cuDNN is planned for. Within a window, that spares it most of a long sample.
int PlannedKeys(const AttentionShape& shape);
// How many of those come before the slice that starts at `first`.
int PlannedKeysBefore(const AttentionShape& shape, int first);

// A slice's numbers of queries, and then of keys, for each sample.
int64_t LengthsBytes(const AttentionShape& shape);

// A BF16 bias on the scores of each sequence, which keeps documents apart.
int64_t DocumentMaskBytes(const AttentionShape& shape);

// Otherwise cuDNN's ragged backward pass takes memory for every entry at the full length.
bool SuitsRaggedAttention(const AttentionProblem& problem);

// A ragged plan has an entry for every document of at least this many tokens or that began in an earlier
// slice, and for as many others as fit.
// Empty entries are not free, so there is not one for each token.
inline constexpr int kLongDocument = 128;
int RaggedEntries(const AttentionShape& shape);

// The tokens that cuDNN sizes its ragged buffers for.
int64_t RaggedTokens(const AttentionShape& shape);

// On the device, by entry. An offset counts elements, and there is one more than there are entries.
struct DocumentTables {
  int32_t *lengths = nullptr, *key_lengths = nullptr;  // 0 for an unused entry
  int64_t *query_offsets = nullptr, *kv_offsets = nullptr, *out_offsets = nullptr;
  int64_t* statistics_offsets = nullptr;
};

// The start of ragged attention's workspace. With a null `workspace` it only counts.
struct RaggedBuffers {
  RaggedBuffers(const AttentionShape& shape, std::byte* workspace);

  DocumentTables tables;
  Tensor left_over, left_over_range;    // I32: a `TokenList` of the documents that have no entry
  Tensor keys, values, dkeys, dvalues;  // BF16 [tokens, kv_width]; slices use their cache instead
  Tensor statistics;                    // FP32 [tokens, heads]: `log_sum_exp`, in cuDNN's ragged order
  int64_t bytes;
};

}  // namespace eagerpipe
