#include <algorithm>

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe::cuda {
namespace {

constexpr int kSumColumns = 8, kSumLanes = 128;  // a block's columns, and its threads for each
constexpr int kRowsInFlight = 4;

__global__ void __launch_bounds__(kSumColumns* kSumLanes)
    SumPartialRowsKernel(float* sums, const float* partial, int rows, int width, bool accumulate) {
  __shared__ float by_lane[kSumLanes][kSumColumns];
  const int column = static_cast<int>(blockIdx.x * kSumColumns + threadIdx.x),
            lane = static_cast<int>(threadIdx.y);
  float sum = 0;
#pragma unroll 8
  for (int row = lane; row < rows; row += kSumLanes)
    sum += column < width ? partial[int64_t{row} * width + column] : 0;
  for (int lanes = kSumLanes; lanes > 1; lanes /= 2) {
    if (lane >= lanes / 2 && lane < lanes) by_lane[lane][threadIdx.x] = sum;
    __syncthreads();
    if (lane < lanes / 2) sum += by_lane[lane + lanes / 2][threadIdx.x];
  }
  if (lane == 0 && column < width) sums[column] = accumulate ? sums[column] + sum : sum;
}

// Partial row r gets the sum of rows r, r + groups, and so on.
template <typename T>
struct SumRowsItem {
  float* partial;
  const T* x;
  int64_t rows, groups;
  int width;

  __device__ void operator()(int64_t group, int item) const {
    const int column = item * kPack, available = width - column;
    Pack sum = {};
    for (int64_t first = group; first < rows; first += kRowsInFlight * groups) {
      StoredPack<T> stored[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int64_t row = first + i * groups;
        stored[i] = LoadStored(x + row * width + column, row < rows ? available : 0);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) sum += Widen(stored[i]);
    }
    Store(partial + group * width + column, available, sum);
  }
};

}  // namespace

void SumPartialRows(const Context& context, Tensor sums, const float* partial, int rows, bool accumulate) {
  const auto blocks = static_cast<unsigned>(CeilDiv(sums.cols, kSumColumns));
  SumPartialRowsKernel<<<blocks, dim3(kSumColumns, kSumLanes), 0, context.stream>>>(
      sums.As<float>(), partial, rows, static_cast<int>(sums.cols), accumulate);
}

void SumRows(const Context& context, Tensor sums, Tensor x, bool accumulate) {
  constexpr int64_t kMinRowsPerGroup = 64;
  const int64_t groups = std::min(CeilDiv(x.rows, kMinRowsPerGroup), kMaxPartialRows);
  auto* partial = context.workspace.As<float>();
  WithElementType(x, [&]<typename T>() {
    ForEachItem(context, groups, CeilDiv(x.cols, kPack),
                SumRowsItem<T>{partial, x.As<T>(), x.rows, groups, static_cast<int>(x.cols)});
  });
  SumPartialRows(context, sums, partial, static_cast<int>(groups), accumulate);
}

}  // namespace eagerpipe::cuda
