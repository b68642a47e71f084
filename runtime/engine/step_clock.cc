#include "runtime/engine/step_clock.h"

#include <algorithm>
#include <utility>

#include "runtime/base/stopwatch.h"

namespace eagerpipe {

StepClock::StepClock(Device& device, Stream& compute, int64_t most_collectives)
    : compute_(compute), collective_events_(2 * most_collectives) {
  for (auto& event : moments_) event = device.CreateEvent();
  for (auto& event : collective_events_) event = device.CreateEvent();
}

void StepClock::Mark(Moment moment) {
  enqueued_at_[moment] = HostMilliseconds();
  compute_.Record(*moments_[moment]);
  if (moment != kUpdateFinished) return;
  // The jobs' collectives, which can be thousands, have finished, and the device now has the update to do.
  const Stopwatch stopwatch;
  ReadCollectives(std::ranges::find(collectives_, kNone, &TimedCollective::job) - collectives_.begin());
  early_reading_ms_ = stopwatch.Milliseconds();
}

void StepClock::ForgetCollectives() {
  collectives_.clear();
  collectives_read_ = 0;
}

void StepClock::BeginCollective(const TimedCollective& collective) {
  compute_.BeginRange(NameOf(collective.kind));
  timing_collective_ = 2 * collectives_.size() < collective_events_.size();
  if (!timing_collective_) return;
  compute_.Record(*collective_events_[2 * collectives_.size()]);
  collectives_.push_back(collective);
}

void StepClock::EndCollective() {
  if (timing_collective_) compute_.Record(*collective_events_[2 * collectives_.size() - 1]);
  compute_.EndRange();
}

Span StepClock::Between(const Event& start, const Event& end) const {
  return {start.MillisecondsSince(At(kStarted)), end.MillisecondsSince(At(kStarted))};
}

void StepClock::ReadCollectives(size_t count) {
  for (size_t& i = collectives_read_; i < count; ++i)
    collectives_[i].span = Between(*collective_events_[2 * i], *collective_events_[2 * i + 1]);
}

// The step's start on the host's clock. A GPU reaches no event before the host enqueues it, so each event
// gives a lower bound. The update's start is enqueued on an idle stream, so the tightest bound is off by only
// one launch's latency, which is much the same on all ranks.
double StepClock::HostStart() const {
  if (const std::optional<double> exact = At(kStarted).HostTime()) return *exact;
  double start = 0;
  for (const Moment moment : {kNormStarted, kNormFinished, kUpdateStarted})
    start = std::max(start, enqueued_at_[moment] - At(moment).MillisecondsSince(At(kStarted)));
  return start;
}

void StepClock::Finish(Activity& activity) {
  ReadCollectives(collectives_.size());
  activity.collectives = collectives_;
  activity.norm = Between(At(kNormStarted), At(kNormFinished));
  activity.update = Between(At(kUpdateStarted), At(kUpdateFinished));
  activity.step_ms = activity.update.end;
  activity.host_start = HostStart();
  activity.early_reading_ms = early_reading_ms_;
  std::swap(moments_[kStarted], moments_[kUpdateFinished]);
}

}  // namespace eagerpipe
