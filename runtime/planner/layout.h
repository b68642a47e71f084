#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/params/parameter_spec.h"
#include "runtime/engine/rank_state.h"
#include "runtime/engine/run_spec.h"
#include "runtime/planner/device_model.h"

namespace eagerpipe {

// How a run is cut and scheduled, and what that is expected to cost. It is a pure function of its inputs, so
// all ranks work out the same one.
struct Layout : ExecutionPlan {
  MachineCosts machine;
  Costs costs;                          // of its stages
  bool split_yields_to_memory = false;  // the fastest split would not fit

  Timeline Predict(int plan_index) const;
};

// Without a `layer_split` it takes the fastest split that fits `budgets`, or the fastest of all if none does.
absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const MachineCosts& machine,
                                  const std::vector<MemoryBudget>& budgets);

// The same from a data sheet, over a slow network: too high a guess of latency costs almost nothing.
absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryBudget>& budgets);

// A named or given schedule, checked against the run's sizes.
absl::StatusOr<Schedule> ScheduleOf(const RunSpec& spec, const ScheduleChoice& choice);

// With everything decided: a schedule for each of the run's choices, all placed as in `staging`.
absl::StatusOr<Layout> LayoutOf(const RunSpec& spec, const MachineCosts& machine, const Staging& staging,
                                std::vector<Schedule> schedules);

// Sets `layout.memory`.
void CountMemory(const RunSpec& spec, Layout& layout);

int64_t BytesNeeded(const Layout& layout, const MemoryBudget& budget);

// Null if the layout fits.
const MemoryBudget* MostExceededBudget(const Layout& layout, const std::vector<MemoryBudget>& budgets);

// Whether any budget is for more than one rank.
bool SomeRanksShare(const std::vector<MemoryBudget>& budgets);

// What each rank may take if those under one budget take alike.
std::vector<int64_t> EqualShares(int ranks, const std::vector<MemoryBudget>& budgets);

}  // namespace eagerpipe
