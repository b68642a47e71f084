#include "runtime/planner/grid_ranking.h"

#include <algorithm>
#include <utility>

#include "runtime/planner/memory_advice.h"

namespace eagerpipe {
namespace {

// Those that fit come first, by speed, and then the others by size.
std::pair<bool, double> Standing(const RankedGrid& ranked) {
  return {!ranked.fits, ranked.fits ? -ranked.tokens_per_s : static_cast<double>(ranked.memory_bytes)};
}

// The best of `spec` as it is and with one memory saving after another. It goes on past the first that fits
// if memory decided that one's split, which can then be far from even. Nothing if the grid is refused.
std::optional<RankedGrid> TryGrid(RunSpec spec, const TargetMachine& machine) {
  std::optional<RankedGrid> best;
  std::vector<std::string> savings;
  const auto ends_search = [&] {
    const absl::StatusOr<Prediction> prediction = PredictRun(spec, machine, /*explain_misfit=*/false);
    if (!prediction.ok()) return true;
    const RankedGrid ranked{spec,
                            savings,
                            prediction->timeline.step,
                            prediction->TokensPerSecond(),
                            prediction->layout->FullestArenaBytes(),
                            prediction->fits.ok()};
    if (!best || Standing(ranked) < Standing(*best)) best = ranked;
    return ranked.fits && !prediction->layout->split_yields_to_memory;
  };
  if (ends_search()) return best;
  for (const MemorySaving& saving : MemorySavings()) {
    if (saving.changes_micro_batches || !saving.apply(spec)) continue;
    savings.emplace_back(saving.flags);
    if (ends_search()) break;
  }
  return best;
}

}  // namespace

std::vector<RankedGrid> RankGrids(int ranks, int blocks, const TargetMachine& machine,
                                  const std::function<absl::StatusOr<RunSpec>(const Grid&)>& spec_for) {
  std::vector<RankedGrid> grids;
  for (int tp_size = 1; tp_size <= std::min(ranks, machine.gpus_per_host); ++tp_size) {
    if (ranks > machine.gpus_per_host && machine.gpus_per_host % tp_size != 0) continue;
    for (int pp_size = 1; pp_size <= blocks; ++pp_size) {
      if (ranks % (tp_size * pp_size) != 0) continue;
      const absl::StatusOr<RunSpec> spec = spec_for({ranks / (tp_size * pp_size), pp_size, tp_size});
      if (!spec.ok()) continue;
      if (std::optional<RankedGrid> ranked = TryGrid(*spec, machine)) grids.push_back(*std::move(ranked));
    }
  }
  std::ranges::stable_sort(grids, {}, Standing);
  return grids;
}

}  // namespace eagerpipe
