#include "runtime/learning_rate.h"

#include <cmath>
#include <numbers>

namespace eagerpipe {

double LearningRate::At(int64_t step) const {
  if (step <= warmup_steps) return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (style == DecayStyle::kConstant) return peak;
  if (step >= decay_steps) return minimum;
  const double done =
      static_cast<double>(step - warmup_steps) / static_cast<double>(decay_steps - warmup_steps);
  return std::lerp(peak, minimum,
                   style == DecayStyle::kLinear ? done : (1 - std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace eagerpipe
