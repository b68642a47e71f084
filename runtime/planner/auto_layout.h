#pragma once

#include "runtime/planner/layout.h"

namespace eagerpipe {

// `--schedule auto`: searches job order, split, stages per rank and each stage's recompute, apart from what
// `spec` fixes. Every named schedule is a candidate too, so the result is never slower than the best of them
// that fits. If nothing fits, it returns the smallest.
absl::StatusOr<Layout> SearchLayout(const RunSpec& spec, const MachineCosts& machine,
                                    const std::vector<MemoryBudget>& budgets);

}  // namespace eagerpipe
