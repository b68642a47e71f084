#include "comm/link.h"
#include "kernels/device/gpu.h"

namespace eagerpipe {

absl::StatusOr<Transport> NcclTransport(int /*rank*/, bool /*shares_gpu*/) { return OpenGpu(0).status(); }

}  // namespace eagerpipe
