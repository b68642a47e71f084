#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/dtype.h"

#ifdef __CUDACC__
#define EP_HOST_DEVICE __host__ __device__
#else
#define EP_HOST_DEVICE
#endif

namespace eagerpipe {

// Part `index` of `count` equal parts. It also stands for rank `index` in a group of `count` ranks.
struct Share {
  int index = 0, count = 1;
};

// A view of a dense row-major matrix in a device's memory; a vector is one row. It owns nothing. `data` is
// null for a tensor that is absent, or that a counting arena laid out.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0, cols = 0;

  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * SizeOf(dtype); }
  bool empty() const { return size() == 0; }

  template <typename T>
  EP_HOST_DEVICE T* As() const {
    return reinterpret_cast<T*>(data);
  }

  template <typename T>
  EP_HOST_DEVICE T* Row(int64_t row) const {
    return As<T>() + row * cols;
  }

  Tensor Rows(int64_t first, int64_t count) const {
    return {data == nullptr ? nullptr : data + first * cols * SizeOf(dtype), dtype, count, cols};
  }

  // `share.count` divides the rows.
  Tensor Part(Share share) const { return Rows(rows / share.count * share.index, rows / share.count); }

  // The same memory as a column of elements.
  Tensor Flat() const { return {data, dtype, size(), 1}; }

  // The same memory as a column of bytes, so that `Rows` cuts anywhere.
  Tensor AsBytes() const { return {data, DType::kU8, bytes(), 1}; }
};

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

}  // namespace eagerpipe
