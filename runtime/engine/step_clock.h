#pragma once

#include <array>
#include <memory>
#include <vector>

#include "kernels/device/device.h"
#include "runtime/engine/activity.h"

namespace eagerpipe {

// The device events that time a step outside the executor. A step runs from the end of the one before, or
// from `Restart`.
class StepClock {
 public:
  enum Moment : uint8_t { kStarted, kNormStarted, kNormFinished, kUpdateStarted, kUpdateFinished, kMoments };

  // `compute` outlives this. Collectives past `most_collectives` since `ForgetCollectives` are not timed.
  StepClock(Device& device, Stream& compute, int64_t most_collectives);

  void Restart() { Mark(kStarted); }
  void Mark(Moment moment);
  const Event& At(Moment moment) const { return *moments_[moment]; }

  void ForgetCollectives();
  void BeginCollective(const TimedCollective& collective);
  void EndCollective();

  // Once the update has finished: adds what this clock has timed, and starts the next step there.
  void Finish(Activity& activity);

 private:
  Span Between(const Event& start, const Event& end) const;
  void ReadCollectives(size_t count);
  double HostStart() const;

  Stream& compute_;
  std::array<std::unique_ptr<Event>, kMoments> moments_;
  std::vector<std::unique_ptr<Event>> collective_events_;  // a start and an end for each
  std::vector<TimedCollective> collectives_;
  size_t collectives_read_ = 0;
  bool timing_collective_ = false;
  std::array<double, kMoments> enqueued_at_{};  // on the host's clock
  double early_reading_ms_ = 0;
};

}  // namespace eagerpipe
