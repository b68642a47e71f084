#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe::cuda {

inline constexpr int kPack = 8;  // elements that a thread moves at once: 16 bytes of BF16
inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

// Calls `body.template operator()<T>()` with the element type of `tensor`.
template <typename Body>
void WithElementType(const Tensor& tensor, Body body) {
  if (tensor.dtype == DType::kBF16) {
    body.template operator()<__nv_bfloat16>();
  } else {
    body.template operator()<float>();
  }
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
};

template <typename T>
struct alignas(16) StoredPack {
  T values[kPack];
};

template <typename T>
__device__ bool IsWholeAndAligned(const T* address, int64_t available) {
  return available >= kPack && reinterpret_cast<uintptr_t>(address) % alignof(StoredPack<T>) == 0;
}

// Reads min(kPack, available) elements, by vector loads where it can; the rest become zero.
template <typename T>
__device__ StoredPack<T> LoadStored(const T* from, int64_t available) {
  if (IsWholeAndAligned(from, available)) return *reinterpret_cast<const StoredPack<T>*>(from);
  StoredPack<T> stored;
#pragma unroll
  for (int i = 0; i < kPack; ++i) stored.values[i] = i < available ? from[i] : T(0.0F);
  return stored;
}

template <typename T>
__device__ Pack Widen(const StoredPack<T>& stored) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = float(stored.values[i]);
  return pack;
}

template <typename T>
__device__ Pack Load(const T* from, int64_t available) {
  return Widen(LoadStored(from, available));
}

// Writes min(kPack, available) elements.
template <typename T>
__device__ void Store(T* to, int64_t available, const Pack& pack) {
  StoredPack<T> stored;
#pragma unroll
  for (int i = 0; i < kPack; ++i) stored.values[i] = T(pack[i]);
  if (IsWholeAndAligned(to, available)) {
    *reinterpret_cast<StoredPack<T>*>(to) = stored;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < available) to[i] = stored.values[i];
  }
}

}  // namespace eagerpipe::cuda
