#include "comm/link.h"
#include "kernels/device/gpu.h"

namespace eagerpipe {

absl::StatusOr<Transport> NcclTransport(int /*rank*/, const NcclOptions& /*options*/) {
  return OpenGpu(0).status();
}

absl::StatusOr<MemorySharing> GpuMemorySharing() { return OpenGpu(0).status(); }

}  // namespace eagerpipe
