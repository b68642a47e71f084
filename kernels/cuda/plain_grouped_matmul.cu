#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {
namespace {

// A block computes a square of the output, of which each thread has a small square.
constexpr int kGroupedTile = 64, kGroupedDepth = 16, kPerThread = 4,
              kThreadsAcross = kGroupedTile / kPerThread;
static_assert(kThreadsAcross * kThreadsAcross == kThreads);

// A factor of one expert's matmul: `size` rows or columns of the output, by the depth.
template <typename T>
struct GroupedFactor {
  const T* values;
  int64_t size, stride, depth_stride;

  // Zeros lie past its edges.
  __device__ void Stage(float (&staged)[kGroupedDepth][kGroupedTile + 1], int64_t first, int64_t done,
                        int64_t depth) const {
    for (int at = static_cast<int>(threadIdx.x); at < kGroupedTile * kGroupedDepth; at += kThreads) {
      const int i = depth_stride == 1 ? at / kGroupedDepth : at % kGroupedTile;
      const int d = depth_stride == 1 ? at % kGroupedDepth : at / kGroupedTile;
      staged[d][i] = first + i < size && done + d < depth
                         ? float(values[(first + i) * stride + (done + d) * depth_stride])
                         : 0;
    }
  }
};

// out[i, j] = the sum over the depth of left[i] right[j], from row `first_row` and the block's column on.
template <typename T, typename Out>
__device__ void MultiplyTile(Out* out, const GroupedFactor<T>& left, const GroupedFactor<T>& right,
                             int64_t depth, int64_t first_row, bool accumulate) {
  __shared__ float lefts[kGroupedDepth][kGroupedTile + 1];
  __shared__ float rights[kGroupedDepth][kGroupedTile + 1];
  const int64_t first_col = int64_t{blockIdx.y} * kGroupedTile;
  const int down = static_cast<int>(threadIdx.x) / kThreadsAcross,
            across = static_cast<int>(threadIdx.x) % kThreadsAcross;
  float sums[kPerThread][kPerThread] = {};
  for (int64_t done = 0; done < depth; done += kGroupedDepth) {
    left.Stage(lefts, first_row, done, depth);
    right.Stage(rights, first_col, done, depth);
    __syncthreads();
    for (int d = 0; d < kGroupedDepth; ++d) {
#pragma unroll
      for (int at = 0; at < kPerThread * kPerThread; ++at) {
        const int i = at / kPerThread, j = at % kPerThread;
        sums[i][j] += lefts[d][down + i * kThreadsAcross] * rights[d][across + j * kThreadsAcross];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int at = 0; at < kPerThread * kPerThread; ++at) {
    const int i = at / kPerThread, j = at % kPerThread;
    const int64_t row = first_row + down + i * kThreadsAcross, col = first_col + across + j * kThreadsAcross;
    if (row >= left.size || col >= right.size) continue;
    Out& to = out[row * right.size + col];
    to = Out(accumulate ? float(to) + sums[i][j] : sums[i][j]);
  }
}

// The experts' tiles of rows are counted one after the other, and blocks past the last have nothing to do.
template <typename T>
__global__ void __launch_bounds__(kThreads) GroupedRowsKernel(GroupedOperands operands, int experts) {
  const auto* offsets = operands.offsets.As<int32_t>();
  int64_t first_row = int64_t{blockIdx.x} * kGroupedTile;
  for (int expert = 0; expert < experts; ++expert) {
    const int64_t rows = offsets[expert + 1] - offsets[expert];
    if (first_row >= rows) {
      first_row -= (rows + kGroupedTile - 1) / kGroupedTile * kGroupedTile;
      continue;
    }
    const Tensor &out = operands.out, &a = operands.a, &b = operands.b;
    const T* weight = b.Row<T>(b.rows / experts * expert);
    const bool is_forward = operands.pass == GroupedPass::kForward;
    return MultiplyTile<T>(out.Row<T>(offsets[expert]), {a.Row<T>(offsets[expert]), rows, a.cols, 1},
                           {weight, out.cols, is_forward ? b.cols : 1, is_forward ? 1 : b.cols}, a.cols,
                           first_row, false);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) GroupedWeightGradKernel(GroupedOperands operands) {
  const Tensor &a = operands.a, &b = operands.b;
  const auto* offsets = operands.offsets.As<int32_t>() + blockIdx.z;
  MultiplyTile<T>(operands.out.Row<float>(blockIdx.z * a.cols), {a.Row<T>(offsets[0]), a.cols, 1, a.cols},
                  {b.Row<T>(offsets[0]), b.cols, 1, b.cols}, offsets[1] - offsets[0],
                  int64_t{blockIdx.x} * kGroupedTile, operands.accumulate);
}

}  // namespace

void PlainGroupedMatmul(const Context& context, const GroupedOperands& operands) {
  const auto tiles = [](int64_t extent) { return static_cast<unsigned>(CeilDiv(extent, kGroupedTile)); };
  const int experts = operands.experts();
  WithElementType(operands.a, [&]<typename T>() {
    if (operands.pass == GroupedPass::kWeightGrad) {
      const dim3 blocks(tiles(operands.outputs()), tiles(operands.inputs()), experts);
      GroupedWeightGradKernel<T><<<blocks, kThreads, 0, context.stream>>>(operands);
    } else {
      const dim3 blocks(tiles(operands.rows()) + experts - 1, tiles(operands.out.cols));
      GroupedRowsKernel<T><<<blocks, kThreads, 0, context.stream>>>(operands, experts);
    }
  });
}

}  // namespace eagerpipe::cuda
