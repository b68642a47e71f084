#pragma once

#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

enum class KernelFault : uint8_t {
  kNone,
  kReadsPastTheEnd,
  kMisalignedLoad,
  kMissingBarrier,
  kLostAtomic,
  kUnsetSharedMemory,
  kDivergentBarrier,
  kShuffleWithAbsentLane,
};

// Reverses the 64 values of FP32 `x` in place through shared memory, with one mistake.
void ReverseWith(KernelFault fault, const Context& context, Tensor x);

// Launches a grid of 1 x `rows` blocks.
void LaunchRows(const Context& context, unsigned rows);

}  // namespace eagerpipe::cuda
