#pragma once

#include <cstdint>

namespace eagerpipe {

enum class DecayStyle : uint8_t { kConstant, kLinear, kCosine };

// A linear rise that reaches `peak` at step `warmup_steps`, then a decay that reaches `minimum` at step
// `decay_steps` and stays there.
struct LearningRate {
  double peak = 3e-4, minimum = 3e-5;
  DecayStyle style = DecayStyle::kCosine;
  int64_t warmup_steps = 0, decay_steps = 0;

  // Steps count from 1.
  double At(int64_t step) const;
};

}  // namespace eagerpipe
