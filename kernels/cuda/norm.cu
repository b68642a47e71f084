#include <algorithm>

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe::cuda {
namespace {

// A block keeps one row in registers: each of its threads holds kPacks packs of it.
template <int kBlock, int kPacks>
struct RowTiling {
  static constexpr int kRowThreads = kBlock, kRowPacks = kPacks, kWidest = kBlock * kPacks * kPack;

  __device__ static int Column(int pack) { return (pack * kBlock + static_cast<int>(threadIdx.x)) * kPack; }
};

// Calls `body.template operator()<Tiling>()` with the first tiling that holds a row.
template <typename Tiling, typename... Wider, typename Body>
void WithFirstTiling(int64_t width, Body body) {
  if constexpr (sizeof...(Wider) == 0) {
    static_assert(Tiling::kWidest == kMaxHiddenSize);
  } else if (width > Tiling::kWidest) {
    return WithFirstTiling<Wider...>(width, body);
  }
  body.template operator()<Tiling>();
}

template <typename Body>
void WithTiling(int64_t width, Body body) {
  WithFirstTiling<RowTiling<128, 1>, RowTiling<256, 1>, RowTiling<256, 2>, RowTiling<512, 2>,
                  RowTiling<512, 4>>(width, body);
}

template <typename T>
struct NormArguments {
  const T *x, *weight, *bias;  // a bias makes it LayerNorm
  float2* statistics;          // each row's mean and 1 / rms
  int64_t rows;
  int width;
  float weight_offset;
};

template <typename T>
NormArguments<T> ArgumentsOf(const NormTensors& norm) {
  return {norm.x.As<T>(), norm.weight.As<T>(),           norm.bias.As<T>(), norm.statistics.As<float2>(),
          norm.x.rows,    static_cast<int>(norm.x.cols), norm.weight_offset};
}

template <typename T, typename Tiling>
__global__ void __launch_bounds__(Tiling::kRowThreads)
    NormKernel(T* y, const NormArguments<T> args, float epsilon, const T* residual) {
  const int64_t row_start = int64_t{blockIdx.x} * args.width;
  const auto width = static_cast<float>(args.width);
  Pack x[Tiling::kRowPacks];
  float sum = 0, squares = 0;
#pragma unroll
  for (int p = 0; p < Tiling::kRowPacks; ++p) {
    x[p] = Load(args.x + row_start + Tiling::Column(p), args.width - Tiling::Column(p));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += x[p][i];
  }
  const float mean = args.bias == nullptr ? 0 : BlockSum<Tiling::kRowThreads>(sum) / width;
#pragma unroll
  for (int p = 0; p < Tiling::kRowPacks; ++p) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      x[p][i] = Tiling::Column(p) + i < args.width ? x[p][i] - mean : 0;
      squares += x[p][i] * x[p][i];
    }
  }
  const float inv_rms = rsqrtf(BlockSum<Tiling::kRowThreads>(squares) / width + epsilon);
  if (threadIdx.x == 0) args.statistics[blockIdx.x] = {mean, inv_rms};
#pragma unroll
  for (int p = 0; p < Tiling::kRowPacks; ++p) {
    const int column = Tiling::Column(p), available = args.width - column;
    const Pack weight = Load(args.weight + column, available);
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[p][i] = x[p][i] * inv_rms * (weight[i] + args.weight_offset);
    if (args.bias != nullptr) x[p] += Load(args.bias + column, available);
    if (residual != nullptr) x[p] += Load(residual + row_start + column, available);
    Store(y + row_start + column, available, x[p]);
  }
}

// `dx` may be `args.x`, and `residual` null. `partial` gets [blocks, width] sums for the weight; LayerNorm
// (kCentered) adds as many for its bias, and for the residual.
template <typename T, typename Tiling, bool kCentered>
__global__ void __launch_bounds__(Tiling::kRowThreads)
    NormBackwardKernel(T* dx, float* partial, const NormArguments<T> args, const T* dy_rows,
                       const T* residual_rows) {
  constexpr int kPacks = Tiling::kRowPacks;
  const auto width = static_cast<float>(args.width);
  StoredPack<T> weight[kPacks];
  Pack sums[kCentered ? 3 : 1][kPacks] = {};
#pragma unroll
  for (int p = 0; p < kPacks; ++p)
    weight[p] = LoadStored(args.weight + Tiling::Column(p), args.width - Tiling::Column(p));

  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    StoredPack<T> x[kPacks], dy[kPacks], residual[kPacks];
    const float2 statistics = args.statistics[row];
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int64_t at = row * args.width + Tiling::Column(p);
      const int available = args.width - Tiling::Column(p);
      x[p] = LoadStored(args.x + at, available);
      dy[p] = LoadStored(dy_rows + at, available);
      residual[p] = residual_rows == nullptr ? StoredPack<T>{} : LoadStored(residual_rows + at, available);
    }
    const auto normalized = [&](int p, int i) { return (x[p][i] - statistics.x) * statistics.y; };
    const auto weighted = [&](int p, int i) { return dy[p][i] * (weight[p][i] + args.weight_offset); };
    float sum = 0, dot = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        sum += weighted(p, i);
        dot += weighted(p, i) * normalized(p, i);
        sums[0][p][i] += dy[p][i] * normalized(p, i);
      }
      if constexpr (kCentered) {
        sums[1][p] += Widen(dy[p]);
        sums[2][p] += Widen(residual[p]);
      }
    }
    const float2 totals = BlockAllReduce<Tiling::kRowThreads>(
        float2{dot, kCentered ? sum : 0},
        [](float2 a, float2 b) { return float2{a.x + b.x, kCentered ? a.y + b.y : 0}; });
    const float along_x = totals.x / width, mean = totals.y / width;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      Pack out = Widen(residual[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        out[i] += statistics.y * (weighted(p, i) - mean - normalized(p, i) * along_x);
      Store(dx + row * args.width + Tiling::Column(p), args.width - Tiling::Column(p), out);
    }
  }
#pragma unroll
  for (int which = 0; which < (kCentered ? 3 : 1); ++which) {
    float* row = partial + (int64_t{which} * gridDim.x + blockIdx.x) * args.width;
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      Store(row + Tiling::Column(p), args.width - Tiling::Column(p), sums[which][p]);
  }
}

}  // namespace

void Norm(const Context& context, Tensor y, const NormTensors& norm, float epsilon, Tensor residual) {
  WithElementType(y, [&]<typename T>() {
    WithTiling(y.cols, [&]<typename Tiling>() {
      NormKernel<T, Tiling><<<static_cast<unsigned>(y.rows), Tiling::kRowThreads, 0, context.stream>>>(
          y.As<T>(), ArgumentsOf<T>(norm), epsilon, residual.As<T>());
    });
  });
}

void NormBackward(const Context& context, const NormTensors& norm, const NormGradients& gradients) {
  const bool centered = !norm.bias.empty();
  if (!centered && !gradients.residual_sums.empty())
    SumRows(context, gradients.residual_sums, gradients.residual, gradients.accumulate);
  // The grid depends on the shape alone, so the order of the sums is the same on every GPU.
  constexpr int64_t kMinRowsPerBlock = 4;
  const int blocks = static_cast<int>(std::min(CeilDiv(norm.x.rows, kMinRowsPerBlock), kMaxPartialRows));
  auto* partial = context.workspace.As<float>();
  WithElementType(norm.x, [&]<typename T>() {
    WithTiling(norm.x.cols, [&]<typename Tiling>() {
      const auto kernel =
          centered ? NormBackwardKernel<T, Tiling, true> : NormBackwardKernel<T, Tiling, false>;
      kernel<<<blocks, Tiling::kRowThreads, 0, context.stream>>>(gradients.dx.As<T>(), partial,
                                                                 ArgumentsOf<T>(norm), gradients.dy.As<T>(),
                                                                 gradients.residual.As<T>());
    });
  });
  SumPartialRows(context,
                 {gradients.dweight, centered ? gradients.dbias : Tensor(),
                  centered ? gradients.residual_sums : Tensor()},
                 partial, blocks, gradients.accumulate);
}

}  // namespace eagerpipe::cuda
