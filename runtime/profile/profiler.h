#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "kernels/device/device.h"
#include "runtime/base/stopwatch.h"
#include "runtime/profile/breakdown.h"

namespace eagerpipe {

// The host's time in timing steps, summed over them.
struct ProfilerCost {
  int64_t steps = 0;
  double between_steps_ms = 0;  // the device idles meanwhile
  double beside_update_ms = 0;
  int64_t events = 0;  // recorded for timing alone
};

// An upper bound on what recording one more event costs an idle stream, in milliseconds.
double TimeAnEvent(Device& device, Stream& stream);

// Breaks every step of one rank down, in bounded memory. A step is only copied when it ends; the ranks
// compare it later, when their devices are busy.
class Profiler {
 public:
  static constexpr size_t kRecentSteps = 5, kSampledSteps = 4096;

  // `plans` and `peers` outlive this.
  Profiler(const Grid& grid, const std::vector<Plan>& plans, Peers& peers)
      : grid_(grid), plans_(plans), peers_(peers), steps_by_plan_(plans.size()) {}

  // When the host read the batch of `step`, on its own clock.
  void AddDataRead(int64_t step, Span span) { data_reads_[step % 2] = span; }

  // Requires that the previous step has been settled.
  void Add(int64_t step, int plan_index, const Activity& activity);

  // Collective. Works out the step that was added last, unless that has been done.
  std::optional<StepTiming> Settle();

  // The rest are about settled steps. The first `warm_up` are left out, or half if there are too few.
  const RankStep& Latest(int plan_index) const { return steps_by_plan_[plan_index].recent.back(); }
  std::vector<RankStep> Recent(int plan_index, int64_t warm_up) const;

  // Past `kSampledSteps`, of a random sample.
  std::vector<StepTiming> Timings(int plan_index, int64_t warm_up) const;

  bool has_steps() const { return cost_.steps > 0; }
  const ProfilerCost& cost() const { return cost_; }

 private:
  struct PendingStep {
    int64_t step = 0;
    int plan_index = 0;
    Activity activity;
    Span data;
  };

  struct PlanSteps {
    int64_t count = 0, first = 0;
    std::vector<StepTiming> sample;
    std::deque<RankStep> recent;

    int64_t FirstAfter(int64_t warm_up) const { return first + std::min(warm_up, count / 2); }
  };

  void AlignClocksIfDue();

  Grid grid_;
  const std::vector<Plan>& plans_;
  Peers& peers_;
  std::vector<PlanSteps> steps_by_plan_;
  std::array<Span, 2> data_reads_;  // the next batch is read before a step ends
  PendingStep pending_;
  bool is_pending_ = false;
  double clock_offset_ = 0;
  int64_t steps_until_alignment_ = 0;
  ProfilerCost cost_;
};

}  // namespace eagerpipe
