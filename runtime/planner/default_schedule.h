#pragma once

#include <vector>

#include "runtime/planner/layout.h"

namespace eagerpipe {

// `MakeLayout`, which first settles a default schedule, and leaves its name and the reason in `spec`. It is
// Eager1F1B, unless its live micro-batches do not fit, or skew the split so far that 1F1B is faster.
absl::StatusOr<Layout> ChooseScheduleAndLayOut(RunSpec& spec, const MachineCosts& machine,
                                               const std::vector<MemoryBudget>& budgets);

}  // namespace eagerpipe
