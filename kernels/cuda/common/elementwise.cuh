#pragma once

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

template <typename Body>
__global__ void __launch_bounds__(kThreads) ForEachItemKernel(int64_t rows, unsigned items, Body body) {
  // 64-bit division is slow, so a block divides once and its threads go on in 32 bits.
  const int64_t first = int64_t{blockIdx.x} * kThreads;
  const int64_t first_row = first <= UINT32_MAX ? static_cast<unsigned>(first) / items : first / items;
  const unsigned offset = static_cast<unsigned>(first - first_row * items) + threadIdx.x;
  const int64_t row = first_row + offset / items;
  if (row < rows) body(row, static_cast<int>(offset % items));
}

// Runs `body(row, item)` on a thread of its own for each of rows x items.
template <typename Body>
void ForEachItem(const Context& context, int64_t rows, int64_t items, Body body) {
  ForEachItemKernel<<<BlocksFor(rows * items), kThreads, 0, context.stream>>>(
      rows, static_cast<unsigned>(items), body);
}

template <typename Body>
__global__ void __launch_bounds__(kThreads) ForEachPackKernel(int64_t count, Body body) {
  const int64_t at = GlobalThread() * kPack;
  if (at < count) body(at, count - at);
}

// Runs `body(at, available)` on a thread of its own for each pack of `count` elements.
template <typename Body>
void ForEachPack(const Context& context, int64_t count, Body body) {
  ForEachPackKernel<<<BlocksFor(CeilDiv(count, kPack)), kThreads, 0, context.stream>>>(count, body);
}

}  // namespace eagerpipe::cuda
