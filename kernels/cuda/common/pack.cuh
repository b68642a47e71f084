#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe::cuda {

inline constexpr int kPack = 8;  // elements that a thread moves at once: 16 bytes of BF16
inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

template <typename Body>
void WithElementType(const Tensor& tensor, Body body) {
  WithFloatType<__nv_bfloat16>(tensor.dtype, body);
}

inline unsigned BlocksFor(int64_t threads) { return static_cast<unsigned>(CeilDiv(threads, kThreads)); }

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

struct Pack {
  float values[kPack];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void operator+=(const Pack& other) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += other[i];
  }

  __device__ void AddScaled(float factor, const Pack& other) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += factor * other[i];
  }

  __device__ void Scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }
};

// A pack as it lies in memory. It is kept as whole words, so that nothing waits for a load before its first
// use.
template <typename T>
struct alignas(16) StoredPack {
  uint32_t words[kPack * sizeof(T) / 4];

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
    }
  }
};

template <typename T>
__device__ StoredPack<T> Narrow(const Pack& pack) {
  StoredPack<T> stored;
#pragma unroll
  for (int i = 0; i < kPack * sizeof(T) / 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      stored.words[i] = __float_as_uint(pack[i]);
    } else {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(pack[2 * i], pack[2 * i + 1]);
      stored.words[i] = pair.x | uint32_t{pair.y} << 16;
    }
  }
  return stored;
}

template <typename T>
__device__ bool IsWholeAndAligned(const T* address, int64_t available) {
  return available >= kPack && reinterpret_cast<uintptr_t>(address) % alignof(StoredPack<T>) == 0;
}

// Reads min(kPack, available) elements, by vector loads where it can; the rest become zero.
template <typename T>
__device__ StoredPack<T> LoadStored(const T* from, int64_t available) {
  if (IsWholeAndAligned(from, available)) return *reinterpret_cast<const StoredPack<T>*>(from);
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = i < available ? float(from[i]) : 0;
  return Narrow<T>(pack);
}

template <typename T>
__device__ Pack Widen(const StoredPack<T>& stored) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = stored[i];
  return pack;
}

template <typename T>
__device__ Pack Load(const T* from, int64_t available) {
  return Widen(LoadStored(from, available));
}

// Writes min(kPack, available) elements.
template <typename T>
__device__ void Store(T* to, int64_t available, const Pack& pack) {
  if (IsWholeAndAligned(to, available)) {
    *reinterpret_cast<StoredPack<T>*>(to) = Narrow<T>(pack);
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < available) to[i] = T(pack[i]);
  }
}

}  // namespace eagerpipe::cuda
