#pragma once

#include <cstdint>

#include "kernels/device/tensor.h"
#include "kernels/expert_arguments.h"
#include "kernels/formulas.h"
#include "kernels/fp8_scale.h"
#include "kernels/summary.h"

namespace eagerpipe {

inline constexpr int kMaxHiddenSize = 16384;  // a norm keeps its row in registers
inline constexpr int kMaxHeadDim = 256;

// Causal grouped-query attention over `batch` sequences. A row of `qkv` is one token's query heads, then its
// key heads, then its value heads.
struct AttentionShape {
  int batch = 0, seq = 0, heads = 0, kv_heads = 0, head_dim = 0;
  int window = 0;         // a query sees this many keys, its own included; 0 for all before it
  float score_scale = 0;  // 0 for 1 / sqrt(head_dim)
  int slices = 1;         // a sample is this many sequences, which come one a call; see `KeyCache`

  EP_HOST_DEVICE int sample_length() const { return seq * slices; }
  int64_t cache_rows() const { return RoundUp(int64_t{batch} * sample_length(), 128); }  // for cuDNN's tiles
  EP_HOST_DEVICE int64_t tokens() const { return int64_t{batch} * seq; }
  EP_HOST_DEVICE int64_t query_width() const { return int64_t{heads} * head_dim; }
  EP_HOST_DEVICE int64_t kv_width() const { return int64_t{kv_heads} * head_dim; }
  EP_HOST_DEVICE int64_t qkv_width() const { return query_width() + 2 * kv_width(); }
  EP_HOST_DEVICE float scale() const {
    return score_scale != 0 ? score_scale : 1 / sqrtf(static_cast<float>(head_dim));
  }

  // The first key that `query` sees. Both count from the sample's start, and `position` from the document's.
  EP_HOST_DEVICE int FirstKey(int query, int position) const {
    return query - (window > 0 && position >= window ? window - 1 : position);
  }
  bool operator==(const AttentionShape&) const = default;
};

// The keys and values of whole samples, for slices to attend to. Each tensor is [cache_rows, kv_width], with
// one sample after another. Rows that are not yet written must be finite.
struct KeyCache {
  Tensor keys, values;
  Tensor dkeys, dvalues;  // FP32, for the backward pass
  int first = 0;          // where in its sample the slice starts
};

struct AttentionTensors {
  Tensor qkv;          // [tokens, qkv_width]
  Tensor out;          // [tokens, query_width]
  Tensor log_sum_exp;  // FP32, batch x heads x seq values
  Tensor positions;    // I32 [tokens, 1], or absent: a token sees only the `position` tokens before it
  KeyCache cache;      // only with slices
};

// One head of one sample: its queries from `first_query` on, and its keys up to the last of those.
struct AttentionHead {
  Tensor queries;  // a row for each, which starts with the head
  Tensor keys;     // a row for each, from the sample's first; the head starts at `key_column`
  int64_t key_column = 0;
  Tensor positions;  // of the queries, as in `AttentionTensors`
  AttentionShape shape;
  int first_query = 0;
};

// An input of matmuls. In FP8 they read two scaled copies in place of `plain`, since the hardware
// wants the summed dimension contiguous; `plain` then only gives the shape.
struct Operand {
  Operand() = default;
  Operand(Tensor tensor) : plain(tensor) {}  // NOLINT(google-explicit-constructor)

  Tensor plain;
  Fp8Format format = Fp8Format::kPlain;
  uint8_t* by_rows = nullptr;     // [rows, cols]
  uint8_t* by_columns = nullptr;  // [cols, rows], with `column_stride` bytes from one row to the next
  int64_t column_stride = 0;
  Fp8Scale* scale = nullptr;

  bool is_fp8() const { return format != Fp8Format::kPlain; }
};

inline constexpr int kFp8Multiple = 16;  // of both dimensions of an FP8 operand

struct MatmulOptions {
  bool transpose_a = false, transpose_b = false;
  Tensor addend;    // added if present; may be the output itself
  Tensor bias;      // added to each row if present
  float scale = 1;  // of op(a) op(b) alone
};

// y = op(matrix) x. The vectors are FP32, and the matrix is FP32 or BF16. It may have no rows.
struct MatVecTask {
  Tensor y, matrix, x;
  bool transposed = false;
};

// RMSNorm, or LayerNorm if there is a bias.
struct NormTensors {
  Tensor x;             // [tokens, width]
  Tensor weight, bias;  // [1, width]
  Tensor statistics;    // FP32 [tokens, 2]: the mean (0 for RMSNorm), and 1 / the root mean square around it
  float weight_offset = 0;  // added to each weight: 1 for a zero-centred norm
};

struct NormGradients {
  Tensor dy;
  Tensor residual;        // added to dx if present
  Tensor dx;              // may be x itself
  Tensor dweight, dbias;  // FP32, or absent for a frozen one
  Tensor residual_sums;   // FP32, or absent: gets the sum of `residual`'s rows, the gradient of a bias added
                          // with it
  bool accumulate = false;
};

// An RMSNorm of each query and key head of `qkv`.
struct HeadNormTensors {
  Tensor qkv;
  Tensor weight;  // [1, 2 x head_dim]: the queries', then the keys'
  AttentionShape shape;
  float epsilon = 0;
  float weight_offset = 0;  // as in `NormTensors`
};

// One RMSNorm over all query heads of `qkv`, and one over all key heads. Tensor-parallel ranks each hold some
// heads, so a token's sums are the total over the ranks' `QkDots`.
struct QkNormTensors {
  Tensor qkv;
  Tensor weight;   // [1, query_width + kv_width]
  Tensor squares;  // FP32 [ranks x tokens, 2]: each rank's sums of squares, of the queries and of the keys
  AttentionShape shape;
  float epsilon = 0;

  // The mean over all ranks' heads, of a tensor like `squares`. `part` is 0 for queries and 1 for keys.
  EP_HOST_DEVICE float MeanOf(const float* sums, int64_t token, int part) const {
    float total = 0, count = 0;
    for (int64_t row = token; row < squares.rows; row += qkv.rows) {
      total += sums[2 * row + part];
      count += static_cast<float>(part == 0 ? shape.query_width() : shape.kv_width());
    }
    return total / count;
  }
};

enum class GateActivation : uint8_t { kSilu, kGelu };

// Calls `body.template operator()<Formula>()`, with `SwiGlu` or `GeGlu`.
template <typename Body>
void WithGluFormula(GateActivation activation, Body body) {
  switch (activation) {
    case GateActivation::kSilu:
      return body.template operator()<SwiGlu>();
    case GateActivation::kGelu:
      return body.template operator()<GeGlu>();
  }
}

// Ids for a table that holds the vocabulary from `first` on. Those outside it read zeros, and add nothing.
struct TokenIds {
  TokenIds(Tensor tensor, int64_t first_id = 0)  // NOLINT(google-explicit-constructor)
      : ids(tensor), first(first_id) {}

  Tensor ids;  // I32 [tokens, 1]
  int64_t first;
};

struct LossArguments {
  Tensor loss_sum;         // one F64, which the rows' losses are added to
  Tensor targets;          // I32 [rows, 1]; a negative target masks its row
  int64_t vocabulary = 0;  // later columns are padding
  Tensor scale;            // one F32: of the gradient
  // For logits that are one tensor-parallel shard of the vocabulary. A row's loss counts on the shard that
  // holds its target.
  int64_t first_token = 0;
  Tensor log_sums;  // FP32 [shards, rows]: every shard's `LogSumExp`
};

// A matrix that is zero but for some blocks, which stand side by side and share no row. Its compact form has
// the blocks one under the other.
struct BlockDiagonal {
  static constexpr int kMostBlocks = 3;

  int blocks = 0;
  int64_t block_cols = 0;
  int64_t first_row[kMostBlocks] = {},
          rows[kMostBlocks] = {};  // NOLINT(modernize-avoid-c-arrays): for kernels

  // Of an element of the full matrix in the compact one, or -1 outside the blocks.
  EP_HOST_DEVICE int64_t CompactIndex(int64_t row, int64_t col) const {
    int64_t above = 0, index = -1;
    for (int block = 0; block < kMostBlocks; above += rows[block++]) {
      const int64_t inner_row = row - first_row[block], inner_col = col - block * block_cols;
      if (inner_row >= 0 && inner_row < rows[block] && inner_col >= 0 && inner_col < block_cols)
        index = (above + inner_row) * block_cols + inner_col;
    }
    return index;
  }
};

// FP32, except `weight`, which is the BF16 copy of `master` or `master` itself.
struct AdamTensors {
  Tensor weight, master, grad, momentum, variance;
};

}  // namespace eagerpipe
