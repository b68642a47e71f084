#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/float_block.h"
#include "kernels/op_arguments.h"

namespace eagerpipe::cpu {

// As the GPU rounds: to nearest even, saturating at the largest finite value.
uint8_t EncodeFp8(float value, Fp8Format format);
float DecodeFp8(uint8_t bits, Fp8Format format);

// Part of an FP8 operand, or of its transpose, with the scale undone.
FloatBlock LoadFp8Block(const Operand& operand, bool transposed, const Rectangle& part,
                        std::vector<float>& buffer);

}  // namespace eagerpipe::cpu
