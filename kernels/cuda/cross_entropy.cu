#include <cfloat>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"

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
__global__ void __launch_bounds__(kRowThreads)
    CrossEntropyKernel(double* losses, T* logits, const int32_t* targets, int width, int vocabulary,
                       float scale) {
  T* row = logits + int64_t{blockIdx.x} * width;
  const int target = targets[blockIdx.x];
  if (target < 0) {
    if (threadIdx.x == 0) losses[blockIdx.x] = 0;
    ForEachLogitPack(row, width,
                     [&](int column, const Pack&) { Store(row + column, width - column, Pack{}); });
    return;
  }
  const auto target_logit = float(row[target]);  // before the reduction's barrier lets anyone overwrite it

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
  const ExpSum total = BlockAllReduce<kRowThreads>(mine, [](ExpSum a, ExpSum b) { return Combine(a, b); });
  if (threadIdx.x == 0) losses[blockIdx.x] = total.largest + logf(total.sum) - target_logit;

  const float factor = scale / total.sum;
  ForEachLogitPack(row, width, [&](int column, Pack pack) {
    pack = HidePadding(pack, vocabulary - column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      pack[i] = FastExp(pack[i] - total.largest) * factor - (column + i == target ? scale : 0);
    }
    Store(row + column, width - column, pack);
  });
}

}  // namespace

void CrossEntropy(const Context& context, Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary,
                  float scale) {
  auto* losses = context.workspace.As<double>();
  WithElementType(logits, [&]<typename T>() {
    CrossEntropyKernel<<<static_cast<unsigned>(logits.rows), kRowThreads, 0, context.stream>>>(
        losses, logits.As<T>(), targets.As<int32_t>(), static_cast<int>(logits.cols),
        static_cast<int>(vocabulary), scale);
  });
  SumInOrder(context, loss_sum, losses, logits.rows, /*accumulate=*/true);
}

}  // namespace eagerpipe::cuda
