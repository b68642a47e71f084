// Included before each rewritten .cu file: CUDA's built-in functions, as far as our kernels use them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <vector_functions.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "tests/emulator/launch.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__  // so that a declaration which the rewrite missed does not compile
#undef __launch_bounds__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __grid_constant__

namespace eagerpipe::emulator {

// Each block finds its shared memory full of NaN. Each declaration gives its own `kSite`.
template <auto kSite, typename T>
void PoisonOnce([[maybe_unused]] T& variable) {
#ifndef __SANITIZE_THREAD__  // which would take it for a race
  static uint64_t poisoned_for = 0;
  if (std::exchange(poisoned_for, blocks_started) != blocks_started)
    std::memset(static_cast<void*>(&variable), 0xFF, sizeof(T));
#endif
}

template <typename T>
T Shuffle(unsigned mask, T value, unsigned from) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const WarpValues values = Exchange(mask, bits);
  if ((values.lanes >> from & 1) == 0) FailInKernel("a shuffle reads a lane that does not take part");
  std::memcpy(&value, &values.by_lane[from], sizeof(T));
  return value;
}

// Folds `fold(result, value, lane)` over the lanes that take part.
template <typename Fold>
unsigned FoldLanes(unsigned mask, unsigned value, Fold fold) {
  const WarpValues values = Exchange(mask, value);
  unsigned result = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    if ((values.lanes >> lane & 1) != 0) result = fold(result, unsigned(values.by_lane[lane]), lane);
  }
  return result;
}

}  // namespace eagerpipe::emulator

inline void __syncthreads(int line = __builtin_LINE()) { eagerpipe::emulator::Barrier(line, false); }

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return eagerpipe::emulator::Barrier(line, vote != 0) ? 1 : 0;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const unsigned lane = eagerpipe::emulator::Lane(), from = (lane ^ bits) % 32;
  return eagerpipe::emulator::Shuffle(mask, value, from / width > lane / width ? lane : from);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return eagerpipe::emulator::FoldLanes(
      mask, vote != 0 ? 1 : 0, [](unsigned all, unsigned one, unsigned lane) { return all | one << lane; });
}

inline void __syncwarp() { eagerpipe::emulator::WarpBarrier(); }

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return eagerpipe::emulator::FoldLanes(
      mask, value, [](unsigned all, unsigned one, unsigned /*lane*/) { return std::max(all, one); });
}

// No fiber is ever interrupted. These three are atomic so that ThreadSanitizer knows.
template <typename T>
T __ldcg(const T* from) {
  return __atomic_load_n(from, __ATOMIC_RELAXED);
}

inline unsigned atomicAdd(unsigned* to, unsigned value) {
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline unsigned atomicMax(unsigned* to, unsigned value) {
  return __atomic_exchange_n(to, std::max(__ldcg(to), value), __ATOMIC_RELAXED);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned select) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (select >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
// NOLINTEND(bugprone-reserved-identifier)

using std::min;
