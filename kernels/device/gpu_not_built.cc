#include "kernels/device/gpu.h"

namespace eagerpipe {

absl::StatusOr<int> CountGpus() {
  if (!NvidiaGpuIsPresent()) return 0;
  return OpenGpu(0).status();
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int /*ordinal*/) {
  return absl::FailedPreconditionError(
      "this build has no CUDA back end; install the CUDA toolkit, run launch/setup and build again");
}

}  // namespace eagerpipe
