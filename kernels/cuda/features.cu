#include <algorithm>

#include "kernels/cuda/common/warp_lanes.cuh"
#include "kernels/features.h"

namespace eagerpipe::cuda {
namespace {

template <typename T>
struct AttentionEntropyItem {
  Tensor out;
  AttentionHead head;

  __device__ void operator()(const WarpLanes& lanes, int64_t row) const {
    AttentionEntropyOfRow<T>(lanes, out, head, row);
  }
};

__global__ void __launch_bounds__(kThreads) SoftmaxEntropyKernel(float* out, Tensor logits, int64_t columns) {
  const int64_t row = GlobalThread();
  if (row < logits.rows) out[row] = EntropyOfLogits(logits.Row<float>(row), columns);
}

constexpr int kMostMatVecs = 60;  // of one launch, whose arguments are limited to 4 KiB
constexpr int kMatVecWarps = kThreads / kWarp;

struct DeviceMatVec {
  Tensor matrix;
  const float* x;
  float* y;
  unsigned first_block, end_block;
  bool transposed;
};

struct MatVecList {
  DeviceMatVec tasks[kMostMatVecs];
};
static_assert(sizeof(MatVecList) <= 4096);

// A warp takes a row. Transposed, a block takes a column for each lane, and its warps share out the rows.
template <typename T>
__device__ void MultiplyVectorInBlock(const DeviceMatVec& task, float (*sums)[kWarp]) {
  const WarpLanes lanes;
  const Tensor& matrix = task.matrix;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int64_t block = blockIdx.x - task.first_block;
  if (!task.transposed) {
    const int64_t row = block * kMatVecWarps + warp;
    if (row >= matrix.rows) return;
    const float dot = DotOverLanes(lanes, matrix.Row<T>(row), task.x, matrix.cols);
    if (lanes.index == 0) task.y[row] = dot;
    return;
  }
  const int64_t col = block * kWarp + lanes.index, rows = col < matrix.cols ? matrix.rows : 0;
  float sum = 0;
#pragma unroll 8
  for (int64_t row = warp; row < rows; row += kMatVecWarps)
    sum += task.x[row] * float(matrix.Row<T>(row)[col]);
  sums[warp][lanes.index] = sum;
  __syncthreads();
  if (warp != 0 || col >= matrix.cols) return;
  for (int other = 1; other < kMatVecWarps; ++other) sum += sums[other][lanes.index];
  task.y[col] = sum;
}

// One kernel for both types and directions, so that one launch takes any mix of them.
__global__ void __launch_bounds__(kThreads) MatVecsKernel(const __grid_constant__ MatVecList list) {
  __shared__ float sums[kMatVecWarps][kWarp];
  int index = 0;
  while (blockIdx.x >= list.tasks[index].end_block) ++index;
  const DeviceMatVec& task = list.tasks[index];
  if (task.matrix.dtype == DType::kBF16) {
    MultiplyVectorInBlock<__nv_bfloat16>(task, sums);
  } else {
    MultiplyVectorInBlock<float>(task, sums);
  }
}

}  // namespace

void AttentionEntropy(const Context& context, Tensor out, const AttentionHead& head) {
  WithElementType(head.queries, [&]<typename T>() {
    ForEachWarp(context, head.queries.rows, AttentionEntropyItem<T>{out, head});
  });
}

void SoftmaxEntropy(const Context& context, Tensor out, Tensor logits, int64_t columns) {
  SoftmaxEntropyKernel<<<BlocksFor(logits.rows), kThreads, 0, context.stream>>>(out.As<float>(), logits,
                                                                                columns);
}

void MatVecs(const Context& context, const std::vector<MatVecTask>& tasks) {
  for (size_t first = 0; first < tasks.size(); first += kMostMatVecs) {
    MatVecList list{};
    unsigned blocks = 0;
    for (size_t i = first; i < std::min(tasks.size(), first + kMostMatVecs); ++i) {
      const MatVecTask& task = tasks[i];
      const auto end =
          static_cast<unsigned>(blocks + CeilDiv(task.y.size(), task.transposed ? kWarp : kMatVecWarps));
      list.tasks[i - first] = {task.matrix, task.x.As<float>(), task.y.As<float>(), blocks,
                               end,         task.transposed};
      blocks = end;
    }
    if (blocks > 0) MatVecsKernel<<<blocks, kThreads, 0, context.stream>>>(list);
  }
}

}  // namespace eagerpipe::cuda
