#pragma once

#include <cuda_runtime_api.h>

namespace eagerpipe::emulator {

inline constexpr int kGpus = 8;

// Which of them the calling thread uses, whatever CUDA_VISIBLE_DEVICES calls it.
int CurrentGpu();
void UseGpu(int gpu);

// Keeps `error` for cudaGetLastError, and returns it.
cudaError_t Report(cudaError_t error);

}  // namespace eagerpipe::emulator
