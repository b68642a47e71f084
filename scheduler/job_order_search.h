#pragma once

#include "scheduler/greedy.h"

namespace eagerpipe {

// Refuses sizes that would take minutes to search.
absl::Status CheckAutoSize(int stages, int micro_batches, int slices);

// Tries the greedy rules within the limits of `most`, and returns the fastest with the step time in `time`.
GreedyRules FastestRules(const GreedyRules& most, const Costs& costs, double& time);

// The fastest job order found within the limits of `most`, with no more live micro-batches than help.
Schedule SearchJobOrder(const GreedyRules& most, const Costs& costs);

}  // namespace eagerpipe
