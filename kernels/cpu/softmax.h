#pragma once

#include <cstdint>

namespace eagerpipe::cpu {

// Replaces values[0, count) with their softmax times `scale`, and returns their log-sum-exp.
float Softmax(float* values, int64_t count, float scale);

}  // namespace eagerpipe::cpu
