#pragma once

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

inline constexpr unsigned kAllLanes = ~0U;

// The lanes of a warp. They all make each call, and all get its result, which is summed in a fixed order.
struct WarpLanes {
  static constexpr int kCount = kWarp;

  __device__ WarpLanes() : index(static_cast<int>(threadIdx.x) % kWarp) {}

  template <typename T>
  __device__ T Sum(T value) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  template <typename T>
  __device__ T Max(T value) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      const T other = __shfl_xor_sync(kAllLanes, value, distance);
      value = other > value ? other : value;
    }
    return value;
  }

  // Each then sees what the others wrote.
  __device__ void Sync() const { __syncwarp(); }

  int index;
};

template <typename Body>
__global__ void __launch_bounds__(kThreads) ForEachWarpKernel(int64_t count, Body body) {
  const int64_t item = GlobalThread() / kWarp;
  if (item < count) body(WarpLanes(), item);
}

// Runs `body(lanes, item)` on a warp of its own for each of `count` items.
template <typename Body>
void ForEachWarp(const Context& context, int64_t count, Body body) {
  ForEachWarpKernel<<<BlocksFor(count * kWarp), kThreads, 0, context.stream>>>(count, body);
}

}  // namespace eagerpipe::cuda
