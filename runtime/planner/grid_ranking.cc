#include "runtime/planner/grid_ranking.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "runtime/planner/memory_advice.h"
#include "scheduler/registry.h"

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
    RankedGrid ranked = Summarize(*prediction);
    ranked.savings = savings;
    if (!best || Standing(ranked) < Standing(*best)) best = ranked;
    return ranked.fits && !prediction->layout->split_yields_to_memory;
  };
  if (ends_search()) return best;
  for (const MemorySaving& saving : MemorySavings()) {
    const std::string flags = saving.cost == MemorySaving::kTime ? saving.apply(spec) : "";
    if (flags.empty()) continue;
    savings.push_back(flags);
    if (ends_search()) break;
  }
  return best;
}

constexpr double kLeastGain = 0.02;  // less is within the error of a prediction

// Only `auto` lets W jobs share a matmul, which saves experts much of their time.
bool GainsByMerging(const RunSpec& spec) {
  constexpr int kMostRankMicroBatches = 1 << 13;  // so that the search takes about a second
  return !spec.deterministic && spec.pp_size * spec.micro_batches <= kMostRankMicroBatches &&
         std::ranges::any_of(spec.ExpertsProblems(), &ExpertsProblem::has_weight_grad);
}

// Takes the fastest named schedule, if that gains enough over the default.
void TrySchedules(RankedGrid& ranked, const TargetMachine& machine) {
  const RankedGrid usual = ranked;
  RunSpec spec = usual.spec;
  std::vector<std::string> names = ScheduleNames();
  if (GainsByMerging(spec)) names.emplace_back("auto");
  for (const std::string& name : names) {
    if (name == usual.spec.schedule.name) continue;
    if (name == "auto" && !usual.savings.empty()) spec.recompute = false;  // it chooses for each stage
    spec.schedule = {.name = name, .overlap = usual.spec.schedule.overlap};
    const absl::StatusOr<Prediction> prediction = PredictRun(spec, machine, /*explain_misfit=*/false);
    if (!prediction.ok() || !prediction->fits.ok()) continue;
    const double gain = prediction->TokensPerSecond() / usual.tokens_per_s - 1;
    if (gain < kLeastGain || prediction->TokensPerSecond() <= ranked.tokens_per_s) continue;
    ranked = Summarize(*prediction);
    if (spec.recompute == usual.spec.recompute) ranked.savings = usual.savings;
    ranked.spec.schedule.reason =
        absl::StrFormat("It is predicted to be %.0f%% faster than %s, the default here.", 100 * gain,
                        usual.spec.schedule.name);
  }
}

// A schedule can win little more than the bubble, so most grids need not try any. `grids` are in order.
void TrySchedulesOfLeaders(std::vector<RankedGrid>& grids, const TargetMachine& machine) {
  constexpr double kMostGainByMerging = 0.25;
  std::vector<double> rates;  // so far, highest first
  for (RankedGrid& ranked : grids) {
    const double to_beat = std::ssize(rates) < kLeadingGrids ? 0 : rates[kLeadingGrids - 1];
    const double most_gain =
        GainsByMerging(ranked.spec) ? std::max(ranked.bubble, kMostGainByMerging) : ranked.bubble;
    if (ranked.fits && most_gain > kLeastGain && ranked.tokens_per_s > to_beat * (1 - most_gain))
      TrySchedules(ranked, machine);
    rates.insert(std::ranges::upper_bound(rates, ranked.tokens_per_s, std::greater()), ranked.tokens_per_s);
  }
}

}  // namespace

RankedGrid Summarize(const Prediction& prediction) {
  return {.spec = *prediction.spec,
          .step_ms = prediction.timeline.step,
          .tokens_per_s = prediction.TokensPerSecond(),
          .bubble = prediction.timeline.bubble,
          .memory_bytes = prediction.layout->FullestArenaBytes(),
          .room_bytes = prediction.room_bytes,
          .fits = prediction.fits.ok()};
}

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
  TrySchedulesOfLeaders(grids, machine);
  std::ranges::stable_sort(grids, {}, Standing);
  return grids;
}

}  // namespace eagerpipe
