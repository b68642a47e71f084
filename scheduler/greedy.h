#pragma once

#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// How a greedy schedule is built. A free rank starts whichever job is ready: an I or an F if it can, since
// other ranks wait for those, and otherwise a W. So forwards run ahead as far as memory lets them, and W
// fills the gaps.
struct GreedyRules {
  std::vector<int> stage_rank;
  int micro_batches = 1;
  std::vector<int> live_limit;  // by stage: micro-batches or slices between F and W; at least `slices`
  bool alternate = false;       // after an I prefer an F, even if a W must first free a slot for it
  int weight_group = 1;
  bool buffered = false;  // as under ReceiveTime::kBuffered
  int slices = 1;         // with several, `weight_group` is 1

  int units() const { return micro_batches * slices; }
};

struct GreedyResult {
  Schedule schedule;
  std::vector<Span> busy;      // by rank: from its first job's start to its last job's end
  std::vector<int> peak_live;  // by stage
};

// Its times are those of `Simulate` under `Rules::kDataFlow`.
GreedyResult ScheduleGreedily(const GreedyRules& rules, const Costs& costs);

struct GreedyTime {
  double step = 0;   // as `StepTime` gives it
  int64_t jobs = 0;  // that were scheduled to find it: a measure of the work, alike on every machine
};

// The same schedule's time alone. It gives up, with an infinite step, once that must be above `longest`.
GreedyTime TimeGreedily(const GreedyRules& rules, const Costs& costs, double longest);

}  // namespace eagerpipe
