#include <algorithm>
#include <bit>
#include <tuple>

#include "kernels/cuda/common/elementwise.cuh"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe::cuda {
namespace {

constexpr int kSumColumns = 8, kSumLanes = 128;  // a block's columns, and its most threads for each
constexpr int kRowsInFlight = 4;

struct SumTargets {
  float* sums[3];
};

__global__ void __launch_bounds__(kSumColumns* kSumLanes)
    SumPartialRowsKernel(const SumTargets targets, const float* all_partial, int rows, int width,
                         bool accumulate, float scale) {
  float* sums = blockIdx.y == 0 ? targets.sums[0] : blockIdx.y == 1 ? targets.sums[1] : targets.sums[2];
  if (sums == nullptr) return;  // the whole block does
  const float* partial = all_partial + int64_t{blockIdx.y} * rows * width;
  __shared__ float by_lane[kSumLanes][kSumColumns];
  const int column = static_cast<int>(blockIdx.x * kSumColumns + threadIdx.x),
            lane = static_cast<int>(threadIdx.y);
  float sum = 0;
#pragma unroll 8
  for (int row = lane; row < rows; row += static_cast<int>(blockDim.y))
    sum += column < width ? partial[int64_t{row} * width + column] : 0;
  for (int lanes = static_cast<int>(blockDim.y); lanes > 1; lanes /= 2) {
    if (lane >= lanes / 2 && lane < lanes) by_lane[lane][threadIdx.x] = sum;
    __syncthreads();
    if (lane < lanes / 2) sum += by_lane[lane + lanes / 2][threadIdx.x];
  }
  if (lane == 0 && column < width) sums[column] = accumulate ? sums[column] + scale * sum : scale * sum;
}

// Partial row r gets the sum of rows r, r + groups, and so on. With kGelu, `x` is first overwritten with
// GELU's gradient.
template <typename T, bool kGelu>
struct SumRowsItem {
  float* partial;
  T* x;
  const T* dout;
  int64_t rows, groups;
  int width;

  __device__ void operator()(int64_t group, int item) const {
    const int column = item * kPack, available = width - column;
    Pack sum = {};
    for (int64_t first = group; first < rows; first += kRowsInFlight * groups) {
      StoredPack<T> stored[kRowsInFlight], from[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int64_t row = first + i * groups;
        stored[i] = LoadStored(x + row * width + column, row < rows ? available : 0);
        if constexpr (kGelu) from[i] = LoadStored(dout + row * width + column, row < rows ? available : 0);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        Pack pack = Widen(stored[i]);
        if constexpr (kGelu) {
#pragma unroll
          for (int j = 0; j < kPack; ++j) pack[j] = from[i][j] * GeluSlope(pack[j]);
          Store(x + (first + i * groups) * width + column, first + i * groups < rows ? available : 0, pack);
        }
        sum += pack;
      }
    }
    Store(partial + group * width + column, available, sum);
  }
};

template <bool kGelu>
void SumRowsInGroups(const Context& context, Tensor sums, Tensor x, Tensor dout, bool accumulate,
                     float scale) {
  const int64_t groups = PartialRowsFor(x.rows);
  auto* partial = context.workspace.As<float>();
  WithElementType(x, [&]<typename T>() {
    ForEachItem(
        context, groups, CeilDiv(x.cols, kPack),
        SumRowsItem<T, kGelu>{partial, x.As<T>(), dout.As<T>(), x.rows, groups, static_cast<int>(x.cols)});
  });
  SumPartialRows(context, {sums}, partial, static_cast<int>(groups), accumulate, scale);
}

}  // namespace

int64_t PartialRowsFor(int64_t rows) {
  constexpr int64_t kMinRowsPerGroup = 32;
  return std::min(CeilDiv(rows, kMinRowsPerGroup), kMaxPartialRows);
}

void SumPartialRows(const Context& context, std::initializer_list<Tensor> sums, const float* partial,
                    int rows, bool accumulate, float scale) {
  SumTargets targets{};
  dim3 blocks(0, 0);
  int width = 0;
  for (unsigned index = 0; const Tensor& tensor : sums) {
    targets.sums[index++] = tensor.As<float>();
    if (!tensor.empty()) std::tie(blocks.y, width) = std::pair(index, static_cast<int>(tensor.cols));
  }
  if (width == 0) return;
  blocks.x = static_cast<unsigned>(CeilDiv(width, kSumColumns));
  const unsigned lanes = std::bit_ceil<unsigned>(std::min(rows, kSumLanes));
  SumPartialRowsKernel<<<blocks, dim3(kSumColumns, lanes), 0, context.stream>>>(targets, partial, rows, width,
                                                                                accumulate, scale);
}

void SumRows(const Context& context, Tensor sums, Tensor x, bool accumulate, float scale) {
  SumRowsInGroups<false>(context, sums, x, {}, accumulate, scale);
}

void GeluBackward(const Context& context, Tensor x, Tensor dout, Tensor dbias, bool accumulate) {
  SumRowsInGroups<true>(context, dbias, x, dout, accumulate, 1);
}

}  // namespace eagerpipe::cuda
