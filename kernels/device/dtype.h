#pragma once

#include <bit>
#include <cstdint>

namespace eagerpipe {

enum class DType : uint8_t { kU8, kBF16, kF32, kI32, kF64 };

constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kU8:
      return 1;
    case DType::kBF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF64:
      return 8;
  }
  return 0;
}

// BF16 on the host. Rounds to nearest even, as the GPU does.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<uint16_t>((is_nan ? 0x7FFF0000U : word + 0x7FFFU + ((word >> 16) & 1U)) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `body.template operator()<T>()` with `Half` for BF16, and otherwise with float.
template <typename Half, typename Body>
void WithFloatType(DType dtype, Body body) {
  if (dtype == DType::kBF16) {
    body.template operator()<Half>();
  } else {
    body.template operator()<float>();
  }
}

}  // namespace eagerpipe
