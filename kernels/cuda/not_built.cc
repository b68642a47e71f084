#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/device/gpu.h"

namespace eagerpipe {

absl::StatusOr<std::unique_ptr<Ops>> CreateCudaOps(Stream& /*stream*/, const OpsOptions& /*options*/) {
  return OpenGpu(0).status();
}

}  // namespace eagerpipe
