#pragma once

#include <cstdint>

namespace eagerpipe {

enum class DecayStyle : uint8_t { kConstant, kLinear, kCosine };

// A linear rise that reaches `peak` at step `warmup_steps`, a plateau up to step `decay_start`, then a decay
// that reaches `minimum` at step `decay_end` and stays there. Steps count from 1.
struct LearningRate {
  double peak = 3e-4, minimum = 3e-5;
  DecayStyle style = DecayStyle::kCosine;
  int64_t warmup_steps = 0, decay_start = 0, decay_end = 0;
  double decayed_at_start = 0;  // the share of the decay's curve that was behind when its end was moved

  double At(int64_t step) const;

  // The same up to `step`. From there it goes on without a jump, and ends its decay where `moved` does.
  LearningRate ContinuedTo(const LearningRate& moved, int64_t step) const;

 private:
  double DecayedAt(int64_t step) const;
};

}  // namespace eagerpipe
