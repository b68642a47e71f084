#include <algorithm>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe::cuda {
namespace {

// A block keeps one row in registers: each thread holds kPacks packs of it.
__device__ int NormColumn(int pack) { return (pack * kThreads + static_cast<int>(threadIdx.x)) * kPack; }

template <typename Body>
void WithPacksPerThread(int64_t width, Body body) {
  constexpr int kPerPass = kThreads * kPack;
  static_assert(8 * kPerPass == kMaxHiddenSize);
  if (width <= kPerPass) {
    body.template operator()<1>();
  } else if (width <= 2 * kPerPass) {
    body.template operator()<2>();
  } else if (width <= 4 * kPerPass) {
    body.template operator()<4>();
  } else {
    body.template operator()<8>();
  }
}

template <typename T, int kPacks>
__global__ void __launch_bounds__(kThreads)
    RmsNormKernel(T* y, float* inv_rms, const T* x, const T* weight, int width, float epsilon) {
  const int64_t row_start = int64_t{blockIdx.x} * width;
  Pack values[kPacks];
  float squares = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    values[p] = Load(x + row_start + NormColumn(p), width - NormColumn(p));
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares += values[p][i] * values[p][i];
  }
  const float factor = rsqrtf(BlockSum<kThreads>(squares) / static_cast<float>(width) + epsilon);
  if (threadIdx.x == 0) inv_rms[blockIdx.x] = factor;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = NormColumn(p);
    const Pack weights = Load(weight + column, width - column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[p][i] = values[p][i] * factor * weights[i];
    Store(y + row_start + column, width - column, values[p]);
  }
}

template <typename T>
struct NormBackwardArguments {
  T* dx;                   // may be x
  float* partial_dweight;  // [blocks, width]
  const T *x, *weight, *dy, *residual;
  const float* inv_rms;
  int64_t rows;
  int width;
};

template <typename T, int kPacks>
__global__ void __launch_bounds__(kThreads) RmsNormBackwardKernel(const NormBackwardArguments<T> args) {
  StoredPack<T> weight[kPacks];
  Pack dweight[kPacks] = {};
#pragma unroll
  for (int p = 0; p < kPacks; ++p)
    weight[p] = LoadStored(args.weight + NormColumn(p), args.width - NormColumn(p));

  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    StoredPack<T> x[kPacks], dy[kPacks], residual[kPacks];
    const float inv_rms = args.inv_rms[row];
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int64_t at = row * args.width + NormColumn(p);
      const int available = args.width - NormColumn(p);
      x[p] = LoadStored(args.x + at, available);
      dy[p] = LoadStored(args.dy + at, available);
      residual[p] = LoadStored(args.residual + at, args.residual == nullptr ? 0 : available);
    }
    float dot = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float product = float(dy[p].values[i]) * float(x[p].values[i]);
        dot += product * float(weight[p].values[i]);
        dweight[p][i] += product * inv_rms;
      }
    }
    const float along_x = BlockSum<kThreads>(dot) * inv_rms * inv_rms / static_cast<float>(args.width);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      Pack dx = Widen(residual[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        dx[i] +=
            inv_rms * (float(dy[p].values[i]) * float(weight[p].values[i]) - float(x[p].values[i]) * along_x);
      }
      Store(args.dx + row * args.width + NormColumn(p), args.width - NormColumn(p), dx);
    }
  }
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    Store(args.partial_dweight + int64_t{blockIdx.x} * args.width + NormColumn(p), args.width - NormColumn(p),
          dweight[p]);
  }
}

// A block of kWarp x kWarp threads sums kWarp columns.
__global__ void SumColumnsKernel(float* sums, const float* partial, int rows, int width, bool accumulate) {
  __shared__ float by_thread[kWarp][kWarp];
  const int column = static_cast<int>(blockIdx.x * kWarp + threadIdx.x);
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int row = static_cast<int>(threadIdx.y); row < rows; row += kWarp)
      sum += partial[row * width + column];
  }
  by_thread[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  for (int other = 1; other < kWarp; ++other) sum += by_thread[other][threadIdx.x];
  sums[column] = accumulate ? sums[column] + sum : sum;
}

}  // namespace

void RmsNorm(const Context& context, Tensor y, const NormTensors& norm, float epsilon) {
  WithElementType(y, [&]<typename T>() {
    WithPacksPerThread(y.cols, [&]<int kPacks>() {
      RmsNormKernel<T, kPacks><<<static_cast<unsigned>(y.rows), kThreads, 0, context.stream>>>(
          y.As<T>(), norm.inv_rms.As<float>(), norm.x.As<T>(), norm.weight.As<T>(), static_cast<int>(y.cols),
          epsilon);
    });
  });
}

void RmsNormBackward(const Context& context, const NormTensors& norm, const NormGradients& gradients) {
  // The grid depends on the shape alone, so the order of the sums is the same on every GPU.
  constexpr int64_t kMinRowsPerBlock = 4;
  const int blocks = static_cast<int>(std::min(CeilDiv(norm.x.rows, kMinRowsPerBlock), kMaxNormBlocks));
  const int width = static_cast<int>(norm.x.cols);
  auto* partial = context.workspace.As<float>();
  WithElementType(norm.x, [&]<typename T>() {
    WithPacksPerThread(width, [&]<int kPacks>() {
      RmsNormBackwardKernel<T, kPacks><<<blocks, kThreads, 0, context.stream>>>(
          {gradients.dx.As<T>(), partial, norm.x.As<T>(), norm.weight.As<T>(), gradients.dy.As<T>(),
           gradients.residual.As<T>(), norm.inv_rms.As<float>(), norm.x.rows, width});
    });
  });
  SumColumnsKernel<<<static_cast<unsigned>(CeilDiv(width, kWarp)), dim3(kWarp, kWarp), 0, context.stream>>>(
      gradients.dweight.As<float>(), partial, blocks, width, gradients.accumulate);
}

}  // namespace eagerpipe::cuda
