#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe::cpu {

template <typename Body>
void WithElementType(const Tensor& tensor, Body body) {
  WithFloatType<BFloat16>(tensor.dtype, body);
}

// The CPU's `Lanes`, for arithmetic that it shares with a GPU's warps.
struct OneLane {
  static constexpr int kCount = 1;
  static constexpr int index = 0;  // NOLINT(readability-identifier-naming): a warp's is a variable

  template <typename T>
  static T Sum(T value) {
    return value;
  }
  template <typename T>
  static T Max(T value) {
    return value;
  }
  static void Sync() {}
};

// Calls `body(begin, end)` on chunks of [0, count), in parallel. The chunks depend on `grain` alone.
template <typename Body>
void ParallelChunks(int64_t count, int64_t grain, Body body) {
  const int64_t chunks = CeilDiv(count, grain);
#pragma omp parallel for schedule(dynamic) if (chunks > 1)
  for (int64_t chunk = 0; chunk < chunks; ++chunk) body(chunk * grain, std::min(count, (chunk + 1) * grain));
}

inline constexpr int64_t kGrainElements = 1 << 15;

// Calls `body(row)` for each row of `tensor`, in parallel.
template <typename Body>
void ParallelRows(const Tensor& tensor, Body body) {
  ParallelChunks(tensor.rows, CeilDiv(kGrainElements, tensor.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace eagerpipe::cpu
