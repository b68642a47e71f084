#include <cfloat>

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/quantize.cuh"

namespace eagerpipe::cuda {
namespace {

// Large blocks keep few rows in flight, so a row is still in the L2 cache when it is read again.
constexpr int kRowThreads = 1024;
constexpr int kPacksInFlight = 4;
constexpr int kRowStride = kRowThreads * kPack;

// A sum of exponentials, stored as sum * exp(largest).
struct ExpSum {
  float largest, sum;
};

__device__ ExpSum Combine(ExpSum a, ExpSum b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * FastExp(a.largest - largest) + b.sum * FastExp(b.largest - largest)};
}

// Calls `body(column, pack)` on this thread's share of a row. Loads are issued in groups to hide latency.
template <typename T, typename Body>
__device__ void ForEachLogitPack(const T* row, int width, Body body) {
  for (int first = static_cast<int>(threadIdx.x) * kPack; first < width;
       first += kPacksInFlight * kRowStride) {
    StoredPack<T> stored[kPacksInFlight];
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      stored[p] = LoadStored(row + first + p * kRowStride, width - first - p * kRowStride);
    }
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (first + p * kRowStride < width) body(first + p * kRowStride, Widen(stored[p]));
    }
  }
}

// Padding gets the lowest logit, and so no probability.
__device__ Pack HidePadding(Pack pack, int real_columns) {
  if (real_columns >= kPack) return pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = i < real_columns ? pack[i] : -FLT_MAX;
  return pack;
}

template <typename T>
__device__ ExpSum SumExponentials(const T* row, int vocabulary) {
  ExpSum mine{-FLT_MAX, 0};
  ForEachLogitPack(row, vocabulary, [&](int column, Pack pack) {
    pack = HidePadding(pack, vocabulary - column);
    float largest = mine.largest;
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, pack[i]);
    mine = {largest, mine.sum * FastExp(mine.largest - largest)};
#pragma unroll
    for (int i = 0; i < kPack; ++i) mine.sum += FastExp(pack[i] - largest);
  });
  return BlockAllReduce<kRowThreads>(mine, [](ExpSum a, ExpSum b) { return Combine(a, b); });
}

// What a row's gradient is made from. A masked row's is all zeros.
struct alignas(16) RowSoftmax {
  float largest = 0, factor = 0;
  int target = -1;
  float scale = 0;

  __device__ Pack Gradient(Pack pack, int column, int vocabulary) const {
    if (scale == 0) return {};  // whatever its logits, which may not be finite
    pack = HidePadding(pack, vocabulary - column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = FastExp(pack[i] - largest) * factor;
    if (target >= column && target < column + kPack) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) pack[i] -= column + i == target ? scale : 0;
    }
    return pack;
  }
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    LogSumExpKernel(float* out, const T* logits, int width, int vocabulary) {
  const ExpSum total = SumExponentials(logits + int64_t{blockIdx.x} * width, vocabulary);
  if (threadIdx.x == 0) out[blockIdx.x] = total.largest + logf(total.sum);
}

// The part of the vocabulary that the logits cover. With no `log_sums`, it is all of it.
struct Slice {
  int first_token, vocabulary;
  const float* log_sums;
  int slices;
};

// With `softmaxes` it leaves the gradient to a later kernel.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    CrossEntropyKernel(double* losses, RowSoftmax* softmaxes, T* logits, const int32_t* targets, int width,
                       Slice slice, const float* scale) {
  const int vocabulary = slice.vocabulary;
  T* row = logits + int64_t{blockIdx.x} * width;
  const int target = targets[blockIdx.x];
  RowSoftmax softmax;
  float loss = 0;
  if (target >= 0) {
    const int column = target - slice.first_token;
    const bool holds_target = column >= 0 && column < vocabulary;
    // Read before a barrier lets anyone overwrite it.
    const float target_logit = holds_target ? float(row[column]) : 0;
    ExpSum total;
    if (slice.slices == 0) {
      total = SumExponentials(row, vocabulary);
    } else {
      total = {CombineLogSums(slice.log_sums + blockIdx.x, slice.slices, gridDim.x), 1};
      __syncthreads();
    }
    loss = holds_target ? total.largest + logf(total.sum) - target_logit : 0;
    softmax = {total.largest, *scale / total.sum, holds_target ? column : -1, *scale};
  }
  if (threadIdx.x == 0) losses[blockIdx.x] = loss;
  if (softmaxes == nullptr) {
    ForEachLogitPack(row, width, [&](int column, const Pack& pack) {
      Store(row + column, width - column, softmax.Gradient(pack, column, vocabulary));
    });
  } else if (threadIdx.x == 0) {
    softmaxes[blockIdx.x] = softmax;
  }
}

struct LogitGradientSource {
  static constexpr int kParts = 1;

  const __nv_bfloat16* logits;
  const RowSoftmax* softmaxes;
  int64_t width;
  int vocabulary;

  __device__ Bf16Pack Load(int64_t row, int column) const { return LoadWhole(logits + row * width + column); }
  __device__ void Compute(const Bf16Pack& loaded, int64_t row, int column, Pack* out) const {
    const RowSoftmax softmax = softmaxes[row];
    out[0] = softmax.Gradient(Widen(loaded), column, vocabulary);
  }
};

}  // namespace

void LogSumExp(const Context& context, Tensor out, Tensor logits, int64_t vocabulary) {
  WithElementType(logits, [&]<typename T>() {
    LogSumExpKernel<<<static_cast<unsigned>(logits.rows), kRowThreads, 0, context.stream>>>(
        out.As<float>(), logits.As<T>(), static_cast<int>(logits.cols), static_cast<int>(vocabulary));
  });
}

void CrossEntropy(const Context& context, const Operand& operand, const LossArguments& loss) {
  const Tensor logits = operand.plain;
  const auto vocabulary = static_cast<int>(loss.vocabulary);
  const Slice slice{static_cast<int>(loss.first_token), vocabulary, loss.log_sums.As<float>(),
                    static_cast<int>(loss.log_sums.rows)};
  auto* softmaxes = context.workspace.As<RowSoftmax>();
  auto* losses = reinterpret_cast<double*>(softmaxes + logits.rows);
  WithElementType(logits, [&]<typename T>() {
    CrossEntropyKernel<<<static_cast<unsigned>(logits.rows), kRowThreads, 0, context.stream>>>(
        losses, operand.is_fp8() ? softmaxes : nullptr, logits.As<T>(), loss.targets.As<int32_t>(),
        static_cast<int>(logits.cols), slice, loss.scale.As<float>());
  });
  SumInOrder(context, loss.loss_sum, losses, logits.rows, /*accumulate=*/true);
  if (operand.is_fp8()) {
    QuantizeFrom(context, operand,
                 LogitGradientSource{logits.As<__nv_bfloat16>(), softmaxes, logits.cols, vocabulary});
  }
}

}  // namespace eagerpipe::cuda
