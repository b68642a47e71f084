#include "scheduler/job_order_search.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"

namespace eagerpipe {
namespace {

// Lowers the limits of stages [first, last] together, as far as the step stays within `longest`.
void LowerLimits(GreedyRules& rules, const Costs& costs, double longest, int first, int last) {
  int enough = 0, too_far = *std::max_element(&rules.live_limit[first], &rules.live_limit[last] + 1);
  const GreedyRules start = rules;
  while (enough + 1 < too_far) {
    const int cut = enough == 0 ? 1 : (enough + too_far) / 2;  // where memory binds, not even 1 can go
    GreedyRules lower = start;
    for (int stage = first; stage <= last; ++stage)
      lower.live_limit[stage] = std::max(start.slices, start.live_limit[stage] - cut);
    if (TimeGreedily(lower, costs, longest).step <= longest) {
      enough = cut;
      rules = lower;
    } else {
      too_far = cut;
    }
  }
}

}  // namespace

absl::Status CheckAutoSize(int stages, int micro_batches, int slices) {
  constexpr int kMost = 1 << 16;
  if (int64_t{stages} * micro_batches * slices <= kMost)
    return CheckScheduleSize(stages, micro_batches, slices);
  return absl::InvalidArgumentError(absl::StrCat("--schedule auto takes at most ", kMost,
                                                 " stages x micro-batches", slices > 1 ? " x slices" : "",
                                                 "; name a schedule, such as zb-h1"));
}

GreedyRules FastestRules(const GreedyRules& most, const Costs& costs, double& time) {
  GreedyRules best = most;
  time = std::numeric_limits<double>::infinity();
  for (int group = 1; group <= most.weight_group; group *= 2) {
    GreedyRules rules = most;
    rules.weight_group = group;
    // Pools hold whole groups, unless they hold every micro-batch.
    for (int& limit : rules.live_limit) limit = limit >= most.units() ? most.units() : limit / group * group;
    if (std::ranges::min(rules.live_limit) == 0) break;
    for (const bool alternate : {true, false}) {
      rules.alternate = alternate;
      if (const double found = TimeGreedily(rules, costs, time).step; found < time) {
        time = found;
        best = rules;
      }
    }
  }
  return best;
}

Schedule SearchJobOrder(const GreedyRules& most, const Costs& costs) {
  constexpr double kWorthMemory = 1.002;  // a smaller speed-up is not worth more memory
  double time = 0;
  GreedyRules rules = FastestRules(most, costs, time);
  rules.live_limit = ScheduleGreedily(rules, costs).peak_live;
  // Limits are lowered for runs of stages: fewer runs in a larger step, to bound the time.
  constexpr int kFewestRuns = 4, kMostRuns = 32, kRunsTimesSize = 1 << 19;
  const int stages = static_cast<int>(rules.live_limit.size());
  const int runs = std::clamp(kRunsTimesSize / (stages * rules.units()), kFewestRuns, kMostRuns);
  const int run = (stages + runs - 1) / runs;
  LowerLimits(rules, costs, time * kWorthMemory, 0, stages - 1);
  for (int last = stages - 1; last >= 0; last -= run)
    LowerLimits(rules, costs, time * kWorthMemory, std::max(0, last - run + 1), last);
  return ScheduleGreedily(rules, costs).schedule;
}

}  // namespace eagerpipe
