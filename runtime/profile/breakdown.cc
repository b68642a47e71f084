#include "runtime/profile/breakdown.h"

#include <algorithm>

namespace eagerpipe {
namespace {

// How long at least one span was running.
double CoveredTime(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::start);
  double covered = 0, reached = 0;
  for (const Span& span : spans) {
    covered += std::max(0.0, span.end - std::max(span.start, reached));
    reached = std::max(reached, span.end);
  }
  return covered;
}

}  // namespace

StepTiming BreakDown(const Activity& activity) {
  const double step_ms = activity.step_ms;
  std::vector<Span> computing = activity.jobs;
  computing.insert(computing.end(), {activity.norm, activity.update});
  std::vector<Span> both = computing;
  both.insert(both.end(), activity.transfers.begin(), activity.transfers.end());
  const double busy = CoveredTime(both), compute = CoveredTime(computing);
  const double exposed = std::max(0.0, busy - compute);
  return {.step_ms = step_ms,
          .compute_ms = compute,
          .exposed_comm_ms = exposed,
          .hidden_comm_ms = std::max(0.0, CoveredTime(activity.transfers) - exposed),
          .idle_ms = std::max(0.0, step_ms - busy)};
}

StepTiming MedianStep(std::vector<StepTiming> steps) {
  const auto middle = steps.begin() + std::ssize(steps) / 2;
  std::ranges::nth_element(steps, middle, {}, &StepTiming::step_ms);
  return *middle;
}

}  // namespace eagerpipe
