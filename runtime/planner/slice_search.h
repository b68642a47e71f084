#pragma once

#include <functional>
#include <vector>

#include "runtime/planner/layout.h"

namespace eagerpipe {

// The most slices that are worth trying: a power of two that leaves each long enough to fill the device, and
// makes no more jobs than help the bubble and the memory. 1 if the samples are short.
int MostUsefulSlices(const RunSpec& spec);

// Whether the planner may choose `spec.slices`. Their number changes the bits of a result.
bool ChoosesSlices(const RunSpec& spec);

// `ChooseScheduleAndLayOut`, which first settles the slices if it may, and leaves them in `spec`. It takes
// more only where they fit and fewer do not, or where they are clearly faster.
absl::StatusOr<Layout> ChooseSlicesAndLayOut(RunSpec& spec,
                                             const std::function<MachineCosts(const RunSpec&)>& costs_of,
                                             const std::vector<MemoryBudget>& budgets);

}  // namespace eagerpipe
