#include "runtime/engine/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace eagerpipe {

double LearningRate::DecayedAt(int64_t step) const {
  if (step <= decay_start) return decayed_at_start;
  if (step >= decay_end) return 1;
  return std::lerp(decayed_at_start, 1.0,
                   static_cast<double>(step - decay_start) / static_cast<double>(decay_end - decay_start));
}

double LearningRate::At(int64_t step) const {
  if (step <= warmup_steps) return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (style == DecayStyle::kConstant) return peak;
  const double done = DecayedAt(step);
  return std::lerp(peak, minimum,
                   style == DecayStyle::kLinear ? done : (1 - std::cos(std::numbers::pi * done)) / 2);
}

LearningRate LearningRate::ContinuedTo(const LearningRate& moved, int64_t step) const {
  if (moved.decay_end == decay_end) return *this;
  LearningRate next = *this;
  next.decayed_at_start = DecayedAt(step);
  next.decay_start = std::max(step, warmup_steps);
  next.decay_end = moved.decay_end;
  const bool has_plateau = moved.decay_start > moved.warmup_steps;
  if (has_plateau && next.decayed_at_start == 0)
    next.decay_start = std::max(next.decay_start, moved.decay_start);
  return next;
}

}  // namespace eagerpipe
