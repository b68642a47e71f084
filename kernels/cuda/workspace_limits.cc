#include "kernels/cuda/workspace_limits.h"

#include <algorithm>

#include "kernels/device/arena.h"

namespace eagerpipe {
namespace {

int64_t PathBytes(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  if (problem.dtype != DType::kBF16) return PlainAttentionWorkspaceBytes(shape);
  if (SuitsRaggedAttention(problem)) {
    // In FP32: dQ at the fused buffer's stride, a sum a row, and dK and dV for each query head.
    constexpr int64_t kBytesPerEntry = 4096;
    const int64_t values = RaggedTokens(shape) * (shape.qkv_width() + 2 * int64_t{shape.heads}) +
                           (shape.heads > shape.kv_heads ? shape.cache_rows() * 2 * shape.query_width() : 0);
    return RaggedBuffers(shape, nullptr).bytes + values * 4 + RaggedEntries(shape) * kBytesPerEntry;
  }
  // cuDNN's backward pass keeps dQ in FP32, two sums a row, and dK and dV in BF16 for each query head. To be
  // deterministic it also keeps the scores' gradient.
  const int64_t queries = RoundUp(shape.seq, 256), keys = RoundUp(PlannedKeys(shape), 256);
  const int64_t head_bytes = queries * (shape.head_dim * 4 + 8 + (problem.deterministic ? keys * 2 : 0)) +
                             keys * shape.head_dim * (2 + 2);
  return head_bytes * shape.batch * shape.heads +
         (problem.packed ? DocumentMaskBytes(shape) : LengthsBytes(shape));
}

}  // namespace

int64_t AttentionWorkspaceBytes(const AttentionProblem& problem) {
  return 2 * SliceKeyGradientBytes(problem) + PathBytes(problem);
}

int64_t SliceKeyGradientBytes(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  return shape.slices > 1 && problem.has_backward
             ? shape.cache_rows() * shape.kv_width() * SizeOf(problem.dtype)
             : 0;
}

int64_t LengthsBytes(const AttentionShape& shape) {
  return shape.slices > 1 ? 2 * RoundUp(int64_t{shape.batch} * 4, 256) : 0;
}

int PlannedKeys(const AttentionShape& shape) {
  const int64_t in_window = shape.seq + RoundUp(shape.window, 128);
  return static_cast<int>(shape.window > 0 ? std::min<int64_t>(in_window, shape.sample_length())
                                           : shape.sample_length());
}

int PlannedKeysBefore(const AttentionShape& shape, int first) {
  return std::min(first, PlannedKeys(shape) - shape.seq);
}

int64_t PlainAttentionWorkspaceBytes(const AttentionShape& shape) { return shape.tokens() * shape.heads * 4; }

int64_t DocumentMaskBytes(const AttentionShape& shape) {
  return RoundUp(shape.tokens() * PlannedKeys(shape) * 2, 256);
}

bool SuitsRaggedAttention(const AttentionProblem& problem) {
  return problem.packed && !problem.deterministic && problem.shape.head_dim % 16 == 0;
}

int RaggedEntries(const AttentionShape& shape) {
  constexpr int64_t kFewest = 32;
  return static_cast<int>(
      std::max(kFewest, CeilDiv(shape.tokens(), kLongDocument) + (shape.slices > 1 ? shape.batch : 0)));
}

int64_t RaggedTokens(const AttentionShape& shape) { return RoundUp(shape.tokens(), 128); }

RaggedBuffers::RaggedBuffers(const AttentionShape& shape, std::byte* workspace) {
  Arena arena(workspace);
  const int entries = RaggedEntries(shape);
  tables.lengths = arena.Allocate(DType::kI32, entries, 1).As<int32_t>();
  tables.key_lengths =
      shape.slices > 1 ? arena.Allocate(DType::kI32, entries, 1).As<int32_t>() : tables.lengths;
  for (int64_t** offsets :
       {&tables.query_offsets, &tables.kv_offsets, &tables.out_offsets, &tables.statistics_offsets})
    *offsets = arena.Allocate(DType::kU8, entries + 1, sizeof(int64_t)).As<int64_t>();
  left_over = arena.Allocate(DType::kI32, shape.tokens(), 1);
  left_over_range = arena.Allocate(DType::kI32, 2, 1);
  for (Tensor* heads : {&keys, &values, &dkeys, &dvalues}) {
    if (shape.slices == 1)
      *heads = arena.Allocate(DType::kBF16, RaggedTokens(shape), shape.kv_width()).Rows(0, shape.tokens());
  }
  statistics = arena.Allocate(DType::kF32, RaggedTokens(shape), shape.heads).Rows(0, shape.tokens());
  bytes = arena.used();
}

}  // namespace eagerpipe
