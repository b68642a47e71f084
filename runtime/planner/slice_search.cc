#include "runtime/planner/slice_search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/planner/default_schedule.h"
#include "scheduler/job_order_search.h"

namespace eagerpipe {
namespace {

// Shorter jobs run their kernels less well than the costs say, so more slices must gain this much.
constexpr double kWorthMoreSlices = 1.03;

// Infinite if it does not fit.
double StepOf(const Layout& layout, const std::vector<MemoryBudget>& budgets) {
  return MostExceededBudget(layout, budgets) == nullptr ? layout.Predict(0).step : INFINITY;
}

// Slices win back only the bubble and the recompute.
bool LeavesNothingToGain(const Layout& layout) {
  return layout.Predict(0).bubble < 2 * (kWorthMoreSlices - 1) &&
         std::ranges::max(layout.staging.recompute) == Recompute::kNothing;
}

}  // namespace

int MostUsefulSlices(const RunSpec& spec) {
  constexpr int kEnoughUnitsPerRank = 64, kEnoughSlicesPerRank = 2;
  const int shortest = spec.device == DeviceKind::kCuda ? 2048 : 256;
  const std::vector<int> possible = PossibleSlices(spec);
  int slices = 1;
  while (spec.pp_size > 1 && spec.seq >= 2 * slices * shortest &&
         std::ranges::binary_search(possible, 2 * slices) &&
         (slices < kEnoughSlicesPerRank * spec.pp_size ||
          int64_t{slices} * spec.micro_batches < kEnoughUnitsPerRank * spec.pp_size))
    slices *= 2;
  return slices;
}

bool ChoosesSlices(const RunSpec& spec) {
  return spec.slices_are_open && spec.schedule.is_auto() && !spec.deterministic;
}

absl::StatusOr<Layout> ChooseSlicesAndLayOut(RunSpec& spec,
                                             const std::function<MachineCosts(const RunSpec&)>& costs_of,
                                             const std::vector<MemoryBudget>& budgets) {
  EP_ASSIGN_OR_RETURN(Layout whole, ChooseScheduleAndLayOut(spec, costs_of(spec), budgets));
  const double whole_step = StepOf(whole, budgets);
  if (!ChoosesSlices(spec) || (std::isfinite(whole_step) && LeavesNothingToGain(whole))) return whole;

  // Halves the number until that costs too much.
  std::optional<Layout> taken;
  double fastest = INFINITY;
  RunSpec sliced = spec;
  for (sliced.slices = MostUsefulSlices(spec); sliced.slices > 1; sliced.slices /= 2) {
    if (!CheckAutoSize(spec.pp_size * spec.stages_per_rank.value_or(1), spec.micro_batches, sliced.slices)
             .ok())
      continue;
    EP_ASSIGN_OR_RETURN(Layout layout, MakeLayout(sliced, costs_of(sliced), budgets));
    const double step = StepOf(layout, budgets);
    // Where nothing fits, the refusal is about the smallest.
    if (std::isinf(std::min({step, fastest, whole_step})) &&
        layout.FullestArenaBytes() < whole.FullestArenaBytes()) {
      spec.slices = sliced.slices;
      return layout;
    }
    if (std::isinf(step) || step > kWorthMoreSlices * fastest) break;
    fastest = std::min(fastest, step);
    taken = std::move(layout);
  }
  if (!taken || whole_step <= kWorthMoreSlices * StepOf(*taken, budgets)) return whole;
  spec.slices = taken->plans[0].slices;
  spec.schedule.reason = absl::StrFormat(
      "It chose %d slices, %s.", spec.slices,
      std::isinf(whole_step) ? "since whole samples do not fit"
                             : absl::StrFormat("predicted to be %.2f times as fast as whole samples",
                                               whole_step / StepOf(*taken, budgets)));
  return *std::move(taken);
}

}  // namespace eagerpipe
