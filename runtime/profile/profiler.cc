#include "runtime/profile/profiler.h"

#include <glog/logging.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/formulas.h"
#include "runtime/profile/exchange.h"

namespace eagerpipe {

double TimeAnEvent(Device& device, Stream& stream) {
  std::array<std::unique_ptr<Event>, 33> events;
  for (auto& event : events) event = device.CreateEvent();
  for (auto& event : events) stream.Record(*event);
  stream.Synchronize();
  return events.back()->MillisecondsSince(*events.front()) / static_cast<double>(events.size() - 1);
}

void Profiler::Add(int64_t step, int plan_index, const Activity& activity) {
  CHECK(!std::exchange(is_pending_, true));
  pending_.step = step;
  pending_.plan_index = plan_index;
  pending_.activity = activity;  // into the same memory each time
  pending_.data = data_reads_[step % 2];
  ++cost_.steps;
  cost_.events += std::ssize(activity.jobs) + std::ssize(activity.transfers) +
                  2 * std::ssize(activity.collectives) + 2;  // their starts; and the norm's and the update's
  cost_.beside_update_ms += activity.early_reading_ms;
  cost_.between_steps_ms += HostMilliseconds() - activity.late_reading_from;
}

// Clocks of different hosts drift by up to some tens of microseconds a second.
void Profiler::AlignClocksIfDue() {
  constexpr double kIntervalMs = 1000, kMostSteps = 200;
  if (--steps_until_alignment_ > 0) return;
  const std::string when = absl::StrCat("after step ", pending_.step, ", aligning clocks");
  clock_offset_ = OffsetToFirstRank(peers_, HostMilliseconds, when);
  double step_ms = pending_.activity.step_ms / peers_.size();
  peers_.Sum({&step_ms, 1}, when);
  steps_until_alignment_ = static_cast<int64_t>(std::clamp(kIntervalMs / step_ms, 1.0, kMostSteps));
  VLOG(2) << "rank " << peers_.rank() << ": rank 0's clock is " << clock_offset_ << " ms ahead";
}

std::optional<StepTiming> Profiler::Settle() {
  if (!std::exchange(is_pending_, false)) return std::nullopt;
  const Stopwatch stopwatch;
  AlignClocksIfDue();
  const Plan& plan = plans_[pending_.plan_index];
  PlanSteps& steps = steps_by_plan_[pending_.plan_index];
  if (steps.recent.size() == kRecentSteps) steps.recent.pop_front();
  const RankStep& step = steps.recent.emplace_back(
      AlignStep(pending_.step, pending_.activity, pending_.data, clock_offset_, plan, grid_, peers_));
  const StepTiming timing = BreakDown(step, plan, grid_.PlaceOf(peers_.rank()).pp_rank);

  if (steps.count++ == 0) steps.first = step.step;
  if (steps.sample.size() < kSampledSteps) {
    steps.sample.push_back(timing);
  } else if (const uint64_t slot = RandomBits(0, steps.count) % steps.count; slot < kSampledSteps) {
    steps.sample[slot] = timing;  // reservoir sampling
  }
  cost_.beside_update_ms += stopwatch.Milliseconds();
  return timing;
}

std::vector<RankStep> Profiler::Recent(int plan_index, int64_t warm_up) const {
  const PlanSteps& steps = steps_by_plan_[plan_index];
  return {std::ranges::lower_bound(steps.recent, steps.FirstAfter(warm_up), {}, &RankStep::step),
          steps.recent.end()};
}

std::vector<StepTiming> Profiler::Timings(int plan_index, int64_t warm_up) const {
  const PlanSteps& steps = steps_by_plan_[plan_index];
  std::vector<StepTiming> timings = steps.sample;
  std::erase_if(timings, [&](const StepTiming& timing) { return timing.step < steps.FirstAfter(warm_up); });
  return timings;
}

}  // namespace eagerpipe
