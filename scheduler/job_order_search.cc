#include "scheduler/job_order_search.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"

namespace eagerpipe {
namespace {

double TimeOf(const GreedyRules& rules, const Costs& costs) {
  return StepTime(ScheduleGreedily(rules, costs).busy, costs);
}

// Lowers the limits of stages [first, last] together, as far as the step stays within `longest`.
void LowerLimits(GreedyRules& rules, const Costs& costs, double longest, int first, int last) {
  int enough = 0, too_far = *std::max_element(&rules.live_limit[first], &rules.live_limit[last] + 1);
  const GreedyRules start = rules;
  while (enough + 1 < too_far) {
    const int cut = (enough + too_far) / 2;
    GreedyRules lower = start;
    for (int stage = first; stage <= last; ++stage)
      lower.live_limit[stage] = std::max(1, start.live_limit[stage] - cut);
    if (TimeOf(lower, costs) <= longest) {
      enough = cut;
      rules = lower;
    } else {
      too_far = cut;
    }
  }
}

}  // namespace

absl::Status CheckAutoSize(int stages, int micro_batches) {
  constexpr int kMost = 1 << 16;
  if (int64_t{stages} * micro_batches <= kMost) return CheckScheduleSize(stages, micro_batches);
  return absl::InvalidArgumentError(absl::StrCat("--schedule auto takes at most ", kMost,
                                                 " stages x micro-batches; name a schedule, such as zb-h1"));
}

GreedyRules FastestRules(const GreedyRules& most, const Costs& costs, double& time) {
  GreedyRules best = most;
  time = std::numeric_limits<double>::infinity();
  for (int group = 1; group <= most.weight_group; group *= 2) {
    GreedyRules rules = most;
    rules.weight_group = group;
    // Pools hold whole groups, unless they hold every micro-batch.
    for (int& limit : rules.live_limit)
      limit = limit >= most.micro_batches ? most.micro_batches : limit / group * group;
    if (std::ranges::min(rules.live_limit) == 0) break;
    for (const bool alternate : {true, false}) {
      rules.alternate = alternate;
      if (const double found = TimeOf(rules, costs); found < time) {
        time = found;
        best = rules;
      }
    }
  }
  return best;
}

Schedule SearchJobOrder(const GreedyRules& most, const Costs& costs) {
  constexpr double kWorthMemory = 1.002;  // a smaller speed-up is not worth more memory
  constexpr int kMostRuns = 32;  // limits are lowered for this many runs of stages, to bound the time
  double time = 0;
  GreedyRules rules = FastestRules(most, costs, time);
  rules.live_limit = ScheduleGreedily(rules, costs).peak_live;
  const int stages = static_cast<int>(rules.live_limit.size()), run = (stages + kMostRuns - 1) / kMostRuns;
  LowerLimits(rules, costs, time * kWorthMemory, 0, stages - 1);
  for (int last = stages - 1; last >= 0; last -= run)
    LowerLimits(rules, costs, time * kWorthMemory, std::max(0, last - run + 1), last);
  return ScheduleGreedily(rules, costs).schedule;
}

}  // namespace eagerpipe
