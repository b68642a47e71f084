#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe::cpu {

template <typename Body>
void WithElementType(const Tensor& tensor, Body body) {
  WithFloatType<BFloat16>(tensor.dtype, body);
}

// Calls `body(begin, end)` on pieces of [0, count), in parallel. The pieces depend on `grain` alone.
template <typename Body>
void ParallelPieces(int64_t count, int64_t grain, Body body) {
  const int64_t pieces = CeilDiv(count, grain);
#pragma omp parallel for schedule(dynamic) if (pieces > 1)
  for (int64_t piece = 0; piece < pieces; ++piece) body(piece * grain, std::min(count, (piece + 1) * grain));
}

inline constexpr int64_t kGrainElements = 1 << 15;

// Calls `body(row)` for each row of `tensor`, in parallel.
template <typename Body>
void ParallelRows(const Tensor& tensor, Body body) {
  ParallelPieces(tensor.rows, CeilDiv(kGrainElements, tensor.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

template <typename T>
T* RowOf(const Tensor& tensor, int64_t row) {
  return tensor.As<T>() + row * tensor.cols;
}

}  // namespace eagerpipe::cpu
