#pragma once

#include <cblas.h>

#include <cstdint>
#include <vector>

#include "kernels/device/tensor.h"

namespace eagerpipe::cpu {

struct Rectangle {
  int64_t row, col, rows, cols;
};

// FP32 values with a row stride: what BLAS reads and writes.
struct FloatBlock {
  float* data;
  int64_t rows, cols, stride;

  float* Row(int64_t row) const { return data + row * stride; }
  FloatBlock Rows(int64_t first, int64_t count) const { return {Row(first), count, cols, stride}; }
};

// Uninitialised values in `buffer`, which grows if it must.
FloatBlock Scratch(int64_t rows, int64_t cols, std::vector<float>& buffer);

// Part of an FP32 tensor in place, or part of a BF16 tensor widened into `buffer`.
FloatBlock LoadBlock(const Tensor& tensor, const Rectangle& part, std::vector<float>& buffer);

// Somewhere to compute part of `tensor`, to be followed by `StoreBlock`.
FloatBlock OutputBlock(const Tensor& tensor, const Rectangle& part, std::vector<float>& buffer);
void StoreBlock(const Tensor& tensor, const Rectangle& part, const FloatBlock& values);

// Copies part of `tensor` into `values`, unless they are the same memory.
void CopyIntoBlock(const FloatBlock& values, const Tensor& tensor, const Rectangle& part);

// out = alpha op(a) op(b) + beta out
void Gemm(const FloatBlock& out, float alpha, const FloatBlock& a, bool transpose_a, const FloatBlock& b,
          bool transpose_b, float beta);

}  // namespace eagerpipe::cpu
