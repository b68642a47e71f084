#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/device/gpu.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<std::unique_ptr<Ops>> CreateCudaOps(Device& /*gpu*/, Stream& /*stream*/,
                                                   const OpsOptions& /*options*/) {
  return OpenGpu(0).status();
}

AttentionChoice ChooseAttention(Device& /*gpu*/, const AttentionProblem& /*problem*/) {
  Die(OpenGpu(0).status().message());
}

ExpertsChoice ChooseGroupedMatmuls(Device& /*gpu*/, const ExpertsProblem& /*problem*/) {
  Die(OpenGpu(0).status().message());
}

}  // namespace eagerpipe
