#include "kernels/cpu/float_block.h"

#include <algorithm>

#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

template <typename To, typename From>
void ConvertRow(To* to, const From* from, int64_t count) {
  if (static_cast<const void*>(to) == static_cast<const void*>(from)) return;
  std::transform(from, from + count, to, [](From value) { return static_cast<To>(value); });
}

}  // namespace

FloatBlock Scratch(int64_t rows, int64_t cols, std::vector<float>& buffer) {
  buffer.resize(std::max<size_t>(buffer.size(), rows * cols));
  return {buffer.data(), rows, cols, cols};
}

FloatBlock OutputBlock(const Tensor& tensor, const Rectangle& part, std::vector<float>& buffer) {
  if (tensor.dtype != DType::kF32) return Scratch(part.rows, part.cols, buffer);
  return {tensor.Row<float>(part.row) + part.col, part.rows, part.cols, tensor.cols};
}

void CopyIntoBlock(const FloatBlock& values, const Tensor& tensor, const Rectangle& part) {
  WithElementType(tensor, [&]<typename T>() {
    for (int64_t row = 0; row < part.rows; ++row) {
      ConvertRow(values.Row(row), tensor.Row<T>(part.row + row) + part.col, part.cols);
    }
  });
}

FloatBlock LoadBlock(const Tensor& tensor, const Rectangle& part, std::vector<float>& buffer) {
  const FloatBlock values = OutputBlock(tensor, part, buffer);
  CopyIntoBlock(values, tensor, part);
  return values;
}

void StoreBlock(const Tensor& tensor, const Rectangle& part, const FloatBlock& values) {
  WithElementType(tensor, [&]<typename T>() {
    for (int64_t row = 0; row < part.rows; ++row) {
      ConvertRow(tensor.Row<T>(part.row + row) + part.col, values.Row(row), part.cols);
    }
  });
}

void Gemm(const FloatBlock& out, float alpha, const FloatBlock& a, bool transpose_a, const FloatBlock& b,
          bool transpose_b, float beta) {
  const auto size = [](int64_t value) { return static_cast<blasint>(value); };
  cblas_sgemm(CblasRowMajor, transpose_a ? CblasTrans : CblasNoTrans, transpose_b ? CblasTrans : CblasNoTrans,
              size(out.rows), size(out.cols), size(transpose_a ? a.rows : a.cols), alpha, a.data,
              size(a.stride), b.data, size(b.stride), beta, out.data, size(out.stride));
}

}  // namespace eagerpipe::cpu
