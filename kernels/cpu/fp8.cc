#include "kernels/cpu/fp8.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

struct Fp8Layout {
  int mantissa_bits, lowest_exponent;  // of a normal number
  uint8_t largest_finite;
};

Fp8Layout LayoutOf(Fp8Format format) {
  return format == Fp8Format::kE4M3 ? Fp8Layout{3, -6, 0x7E} : Fp8Layout{2, -14, 0x7B};
}

}  // namespace

uint8_t EncodeFp8(float value, Fp8Format format) {
  if (std::isnan(value)) return 0x7F;
  const Fp8Layout layout = LayoutOf(format);
  const float magnitude = std::min(std::abs(value), 1e6F);
  const int exponent = std::max(std::ilogb(magnitude), layout.lowest_exponent);
  // The leading one, and any carry from rounding, spill into the exponent's bits as they should.
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, layout.mantissa_bits - exponent)));
  const int bits = std::min<int>(((exponent - layout.lowest_exponent) << layout.mantissa_bits) + steps,
                                 layout.largest_finite);
  return static_cast<uint8_t>(bits | (std::signbit(value) ? 0x80 : 0));
}

float DecodeFp8(uint8_t bits, Fp8Format format) {
  const Fp8Layout layout = LayoutOf(format);
  const int magnitude = bits & 0x7F;
  if (magnitude > layout.largest_finite) return NAN;
  const int shifts = std::max((magnitude >> layout.mantissa_bits) - 1, 0);
  const float value = std::ldexp(static_cast<float>(magnitude - (shifts << layout.mantissa_bits)),
                                 shifts + layout.lowest_exponent - layout.mantissa_bits);
  return bits == magnitude ? value : -value;
}

FloatBlock LoadFp8Block(const Operand& operand, bool transposed, const Rectangle& part,
                        std::vector<float>& buffer) {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 256; ++bits)
    values[bits] = DecodeFp8(bits, operand.format) * operand.scale->inverse;
  const uint8_t* data = transposed ? operand.by_columns : operand.by_rows;
  const int64_t stride = transposed ? operand.column_stride : operand.plain.cols;
  const FloatBlock block = Scratch(part.rows, part.cols, buffer);
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int64_t i = 0; i < part.cols; ++i)
      block.Row(row)[i] = values[data[(part.row + row) * stride + part.col + i]];
  }
  return block;
}

void Quantize(const Operand& operand) {
  const Tensor& plain = operand.plain;
  std::vector<float> largest(plain.rows);
  WithElementType(plain, [&]<typename T>() {
    ParallelRows(plain, [&](int64_t row) {
      for (int64_t i = 0; i < plain.cols; ++i) {
        const auto value = float(plain.Row<T>(row)[i]);
        largest[row] = std::fmax(largest[row], std::abs(value));
        operand.by_rows[row * plain.cols + i] = operand.by_columns[i * operand.column_stride + row] =
            EncodeFp8(value * operand.scale->factor, operand.format);
      }
    });
  });
  operand.scale->largest = std::max(operand.scale->largest, std::ranges::max(largest));
}

void UpdateAllScales(Tensor scales, bool keep, float loss_scale) {
  for (int64_t row = 0; row < scales.rows; ++row)
    UpdateScales(scales.As<LinearScales>()[row], keep, loss_scale);
}

}  // namespace eagerpipe::cpu
