#pragma once

#include <cub/block/block_reduce.cuh>

namespace eagerpipe::cuda {

// Combines one value from each thread of the block, in a fixed order, and gives every thread the result.
template <int kBlockThreads, typename Value, typename Combine>
__device__ Value BlockAllReduce(Value value, Combine combine) {
  using Reduce = cub::BlockReduce<Value, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ Value result;
  // Reduce has a barrier before thread 0 returns, so `result` is not rewritten while it is being read.
  const Value total = Reduce(storage).Reduce(value, combine);
  if (threadIdx.x == 0) result = total;
  __syncthreads();
  return result;
}

template <int kBlockThreads, typename Value>
__device__ Value BlockSum(Value value) {
  return BlockAllReduce<kBlockThreads>(value, [](Value a, Value b) { return a + b; });
}

}  // namespace eagerpipe::cuda
