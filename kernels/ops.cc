#include "kernels/ops.h"

#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe {

int64_t WorkspaceBytes(DeviceKind kind, const AttentionProblem& attention, int64_t widest_row) {
  if (kind == DeviceKind::kCpu) return 0;
  const int64_t row_sums = kMaxPartialRows * widest_row * 4 * 3;  // LayerNorm has three sums
  // Operations run one at a time on one stream, so they share the workspace.
  return std::max({kMatmulWorkspaceBytes, row_sums, AttentionWorkspaceBytes(attention)});
}

absl::StatusOr<std::unique_ptr<Ops>> CreateOps(Device& device, Stream& stream, const OpsOptions& options) {
  if (device.info().kind == DeviceKind::kCuda) return CreateCudaOps(device, stream, options);
  return CreateCpuOps(static_cast<CpuStream&>(stream), static_cast<CpuDevice&>(device).threads());
}

}  // namespace eagerpipe
