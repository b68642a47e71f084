#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device/device.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::Status ToStatus(cudaError_t error, const char* call);

cudaDeviceProp CurrentGpuProperties();

// `stream` comes from a GPU.
cudaStream_t NativeStream(Stream& stream);

}  // namespace eagerpipe
