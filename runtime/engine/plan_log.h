#pragma once

#include <span>

#include "scheduler/plan.h"

namespace eagerpipe {

// Debug logs of what the plan decided for one of its ranks: its slots and orders at level 1, and what each
// job and transfer waits for at level 2. `world_ranks` are the pipeline's.
void LogPlan(const Plan& plan, int rank, std::span<const int> world_ranks);

}  // namespace eagerpipe
