#include <cstring>

#include "comm/link.h"
#include "kernels/device/cuda_stream.h"

namespace eagerpipe {
namespace {

absl::StatusOr<std::string> ShareGpuMemory(std::byte* memory) {
  cudaIpcMemHandle_t handle;
  EP_RETURN_IF_ERROR(ToStatus(cudaIpcGetMemHandle(&handle, memory), "sharing GPU memory"));
  return std::string(handle.reserved, sizeof(handle.reserved));
}

absl::StatusOr<Memory> OpenGpuMemory(const std::string& bytes) {
  cudaIpcMemHandle_t handle;
  bytes.copy(handle.reserved, sizeof(handle.reserved));
  void* memory = nullptr;
  EP_RETURN_IF_ERROR(
      WithContext("--link copy needs peer access between the two GPUs, and both visible to the sender; "
                  "--link nccl does not",
                  ToStatus(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
                           "opening the receiver's memory")));
  return Memory(static_cast<std::byte*>(memory), [](std::byte* opened) { cudaIpcCloseMemHandle(opened); });
}

}  // namespace

absl::StatusOr<MemorySharing> GpuMemorySharing() {
  return MemorySharing{CUDA_IPC_HANDLE_SIZE, ShareGpuMemory, OpenGpuMemory};
}

}  // namespace eagerpipe
