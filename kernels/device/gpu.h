#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"

namespace eagerpipe {

// How many GPUs this process can use: 0 where the machine has no NVIDIA GPU or all are hidden from it, and an
// error where one is present but unusable.
absl::StatusOr<int> CountGpus();

// Makes GPU `ordinal` current on the calling thread, which must make all later calls on the device.
absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int ordinal);

// Whether the NVIDIA driver shows this process a GPU, asked without CUDA.
bool NvidiaGpuIsPresent();

}  // namespace eagerpipe
