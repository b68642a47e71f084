#include "runtime/profile/step_clock.h"

#include <utility>

namespace eagerpipe {

StepClock::StepClock(Device& device, Stream& compute, int64_t most_collectives)
    : compute_(compute), collective_events_(2 * most_collectives) {
  for (auto& event : moments_) event = device.CreateEvent();
  for (auto& event : collective_events_) event = device.CreateEvent();
}

void StepClock::BeginCollective(const TimedCollective& collective) {
  timing_collective_ = 2 * collectives_.size() < collective_events_.size();
  if (!timing_collective_) return;
  compute_.Record(*collective_events_[2 * collectives_.size()]);
  collectives_.push_back(collective);
}

void StepClock::EndCollective() {
  if (timing_collective_) compute_.Record(*collective_events_[2 * collectives_.size() - 1]);
}

void StepClock::Finish(Activity& activity) {
  const auto between = [&](const Event& start, const Event& end) {
    return Span{start.MillisecondsSince(At(kStarted)), end.MillisecondsSince(At(kStarted))};
  };
  activity.collectives = collectives_;
  for (size_t i = 0; i < collectives_.size(); ++i)
    activity.collectives[i].span = between(*collective_events_[2 * i], *collective_events_[2 * i + 1]);
  activity.norm = between(At(kNormStarted), At(kNormFinished));
  activity.update = between(At(kUpdateStarted), At(kUpdateFinished));
  activity.step_ms = activity.update.end;
  std::swap(moments_[kStarted], moments_[kUpdateFinished]);
}

}  // namespace eagerpipe
