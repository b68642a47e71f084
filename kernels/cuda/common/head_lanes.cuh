#pragma once

#include <bit>

#include "kernels/cuda/common/pack.cuh"
#include "kernels/op_arguments.h"

namespace eagerpipe::cuda {

static_assert(kWarp * kPack == kMaxHeadDim);

// The neighbouring lanes of a warp that work on one attention head, a pack each.
struct HeadLanes {
  explicit HeadLanes(const AttentionShape& shape)
      : count(static_cast<int>(std::bit_ceil<unsigned>(CeilDiv(shape.head_dim, kPack)))) {}

  // Of this lane's pack in the head.
  __device__ int Offset() const { return static_cast<int>(threadIdx.x) % count * kPack; }

  // Over the whole head. Every lane gets it.
  __device__ float Dot(const Pack& a, const Pack& b) const {
    const unsigned mask = (~0U >> (kWarp - count)) << (threadIdx.x % kWarp / count * count);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    for (int distance = count / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask, sum, distance);
    return sum;
  }

  int count;
};

}  // namespace eagerpipe::cuda
