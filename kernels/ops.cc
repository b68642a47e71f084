#include "kernels/ops.h"

#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe {

int64_t WorkspaceBytes(DeviceKind kind, const AttentionShape& shape, int64_t widest_row, bool deterministic,
                       bool separate_documents) {
  if (kind == DeviceKind::kCpu) return 0;
  const int64_t row_sums = kMaxPartialRows * widest_row * 4 * 3;  // LayerNorm has three sums
  // cuDNN's backward pass keeps dQ in FP32, dK and dV in BF16 for each query head, and two sums a row. To be
  // deterministic it also keeps the scores' gradient.
  const int64_t padded_seq = RoundUp(shape.seq, 256);
  const int64_t row_bytes = int64_t{shape.head_dim} * (4 + 2 + 2) + 8 + (deterministic ? padded_seq * 2 : 0);
  const int64_t attention = padded_seq * shape.batch * shape.heads * row_bytes +
                            (separate_documents ? DocumentMaskBytes(shape) : 0);
  return std::max({kMatmulWorkspaceBytes, row_sums, attention});  // one stream, so they take turns
}

absl::StatusOr<std::unique_ptr<Ops>> CreateOps(Device& device, Stream& stream, const OpsOptions& options) {
  if (device.info().kind == DeviceKind::kCuda) return CreateCudaOps(stream, options);
  return CreateCpuOps(static_cast<CpuStream&>(stream), static_cast<CpuDevice&>(device).threads());
}

}  // namespace eagerpipe
