#include "kernels/cuda/workspace_limits.h"

#include <algorithm>

#include "kernels/device/arena.h"

namespace eagerpipe {

int64_t AttentionWorkspaceBytes(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  if (problem.dtype != DType::kBF16) return PlainAttentionWorkspaceBytes(shape);
  if (SuitsRaggedAttention(problem)) {
    // In FP32: dQ at the fused buffer's stride, dK and dV for each query head, and a sum a row.
    constexpr int64_t kBytesPerEntry = 4096;
    const int64_t row = shape.qkv_width() + (shape.heads > shape.kv_heads ? 2 * shape.query_width() : 0);
    return RaggedBuffers(shape, nullptr).bytes + RaggedTokens(shape) * (row + 2 * int64_t{shape.heads}) * 4 +
           RaggedEntries(shape) * kBytesPerEntry;
  }
  // cuDNN's backward pass keeps dQ in FP32, dK and dV in BF16 for each query head, and two sums a row. To be
  // deterministic it also keeps the scores' gradient.
  const int64_t padded_seq = RoundUp(shape.seq, 256);
  const int64_t row_bytes =
      int64_t{shape.head_dim} * (4 + 2 + 2) + 8 + (problem.deterministic ? padded_seq * 2 : 0);
  return padded_seq * shape.batch * shape.heads * row_bytes + (problem.packed ? DocumentMaskBytes(shape) : 0);
}

int64_t PlainAttentionWorkspaceBytes(const AttentionShape& shape) { return shape.tokens() * shape.heads * 4; }

int64_t DocumentMaskBytes(const AttentionShape& shape) {
  return RoundUp(shape.tokens() * shape.seq * 2, 256);
}

bool SuitsRaggedAttention(const AttentionProblem& problem) {
  return problem.packed && !problem.deterministic && problem.shape.head_dim % 16 == 0;
}

int RaggedEntries(const AttentionShape& shape) {
  constexpr int64_t kFewest = 32;
  return static_cast<int>(std::max(kFewest, CeilDiv(shape.tokens(), kLongDocument)));
}

int64_t RaggedTokens(const AttentionShape& shape) { return RoundUp(shape.tokens(), 128); }

RaggedBuffers::RaggedBuffers(const AttentionShape& shape, std::byte* workspace) {
  Arena arena(workspace);
  const int entries = RaggedEntries(shape);
  tables.lengths = arena.Allocate(DType::kI32, entries, 1).As<int32_t>();
  for (int64_t** offsets :
       {&tables.query_offsets, &tables.kv_offsets, &tables.out_offsets, &tables.statistics_offsets})
    *offsets = arena.Allocate(DType::kU8, entries + 1, sizeof(int64_t)).As<int64_t>();
  left_over = arena.Allocate(DType::kI32, shape.tokens(), 1);
  left_over_range = arena.Allocate(DType::kI32, 2, 1);
  for (Tensor* heads : {&keys, &values, &dkeys, &dvalues})
    *heads = arena.Allocate(DType::kBF16, RaggedTokens(shape), shape.kv_width()).Rows(0, shape.tokens());
  statistics = arena.Allocate(DType::kF32, RaggedTokens(shape), shape.heads).Rows(0, shape.tokens());
  bytes = arena.used();
}

}  // namespace eagerpipe
