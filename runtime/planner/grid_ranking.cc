#include "runtime/planner/grid_ranking.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "runtime/planner/memory_advice.h"
#include "runtime/planner/slice_search.h"
#include "scheduler/job_order_search.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

// Those that fit come first, by speed, and then the others by size.
std::pair<bool, double> Standing(const RankedGrid& ranked) {
  return {!ranked.fits, ranked.fits ? -ranked.tokens_per_s : static_cast<double>(ranked.memory_bytes)};
}

constexpr double kLeastGain = 0.02;  // less is within the error of a prediction

std::optional<RankedGrid> IfItFits(const RunSpec& spec, const TargetMachine& machine) {
  const absl::StatusOr<Prediction> prediction = PredictRun(spec, machine, /*explain_misfit=*/false);
  return prediction.ok() && prediction->fits.ok() ? std::optional(Summarize(*prediction)) : std::nullopt;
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

void TryKeepingAttention(RankedGrid& ranked, const TargetMachine& machine) {
  if (!ranked.fits || ranked.spec.recompute_mode() != Recompute::kAll) return;
  RunSpec spec = ranked.spec;
  spec.keep_attention = true;
  std::optional<RankedGrid> kept = IfItFits(spec, machine);
  if (!kept || kept->tokens_per_s < (1 + kLeastGain) * ranked.tokens_per_s) return;
  kept->savings = ranked.savings;
  kept->savings.emplace_back("--keep-attention");
  ranked = *std::move(kept);
}

// So that its search takes about a second.
bool IsQuickForAuto(const RunSpec& spec) { return spec.pp_size * spec.units() <= 1 << 14; }

// Only `auto` lets W jobs share a matmul, which saves experts much of their time.
bool GainsByMerging(const RunSpec& spec) {
  return !spec.deterministic && spec.slices == 1 && CheckAutoSize(spec.pp_size, spec.micro_batches, 1).ok() &&
         std::ranges::any_of(spec.ExpertsProblems(), &ExpertsProblem::has_weight_grad);
}

// Takes the fastest named schedule, if that gains enough over the default.
void TrySchedules(RankedGrid& ranked, const TargetMachine& machine) {
  const RankedGrid usual = ranked;
  RunSpec spec = usual.spec;
  std::vector<std::string> names = ScheduleNames();
  spec.slices_are_open = false;
  if (GainsByMerging(spec) || (spec.slices > 1 && IsQuickForAuto(spec))) names.emplace_back("auto");
  for (const std::string& name : names) {
    if (name == usual.spec.schedule.name) continue;
    if (name == "auto" && !usual.savings.empty())
      spec.SetRecompute(Recompute::kNothing);  // it chooses for each stage
    spec.schedule = {.name = name, .overlap = usual.spec.schedule.overlap};
    const std::optional<RankedGrid> other = IfItFits(spec, machine);
    if (!other) continue;
    const double gain = other->tokens_per_s / usual.tokens_per_s - 1;
    if (gain < kLeastGain || other->tokens_per_s <= ranked.tokens_per_s) continue;
    ranked = *other;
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

// `spec` is the grid's, as the user gave it.
std::optional<RankedGrid> TrySlices(RunSpec spec, const TargetMachine& machine) {
  RunSpec most = spec;
  most.slices = MostUsefulSlices(spec);
  std::optional<RankedGrid> ranked;
  if (IsQuickForAuto(most)) {
    spec.schedule = most.schedule = {.name = "auto", .overlap = spec.schedule.overlap};
    ranked = IfItFits(ChoosesSlices(spec) ? spec : most, machine);
  } else {
    ranked = TryGrid(most, machine);
    if (ranked) TryKeepingAttention(*ranked, machine);
  }
  return ranked && ranked->fits && ranked->spec.slices > 1 ? ranked : std::nullopt;
}

// A search over slices takes seconds, so only a few grids that could then lead get one. `grids` are sorted.
void AddSlicedContenders(std::vector<RankedGrid>& grids, const TargetMachine& machine,
                         const std::function<absl::StatusOr<RunSpec>(const Grid&)>& spec_for) {
  constexpr int kMostSearches = 3;
  // Slices keep some bubble and slow attention down, and a few of them win only a part of what they might.
  constexpr int kManySlices = 8;
  constexpr double kLeastRoom = 1.05, kLeastRoomForFew = 1.25;
  if (grids.empty() || machine.costs_file) return;
  double to_beat = grids[0].fits ? grids[0].tokens_per_s : 0;
  std::vector<RankedGrid> contenders = grids;
  std::ranges::stable_sort(contenders, std::greater(), &RankedGrid::ideal_tokens_per_s);
  for (int searches = 0; const RankedGrid& whole : contenders) {
    if (searches == kMostSearches) break;
    const RunSpec spec = spec_for(whole.spec.grid()).value();
    const int slices = spec.slices_are_open && !whole.lacks_room_for_weights ? MostUsefulSlices(spec) : 1;
    if (slices == 1 ||
        whole.ideal_tokens_per_s < (slices < kManySlices ? kLeastRoomForFew : kLeastRoom) * to_beat)
      continue;
    ++searches;
    if (std::optional<RankedGrid> sliced = TrySlices(spec, machine)) {
      to_beat = std::max(to_beat, sliced->tokens_per_s);
      grids.push_back(*std::move(sliced));
    }
  }
}

}  // namespace

RankedGrid Summarize(const Prediction& prediction) {
  const RunSpec& spec = *prediction.spec;
  const Layout& layout = *prediction.layout;
  double job_ms = 0;
  for (const int index : spec.model.spec_of_layer)
    job_ms += layout.machine.layers[index].total() / spec.pp_size;
  int64_t state_bytes = 0;
  for (const std::vector<MemoryUse>& uses : layout.memory) state_bytes += uses[0].weights + uses[0].optimizer;
  return {
      .spec = spec,
      .step_ms = prediction.timeline.step,
      .tokens_per_s = prediction.TokensPerSecond(),
      .bubble = prediction.timeline.bubble,
      .memory_bytes = layout.FullestArenaBytes(),
      .room_bytes = prediction.room_bytes,
      .fits = prediction.fits.ok(),
      .ideal_tokens_per_s = static_cast<double>(spec.tokens() * spec.dp_size) * 1e3 / job_ms,
      .lacks_room_for_weights = prediction.room_bytes && state_bytes / spec.pp_size > *prediction.room_bytes};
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
      if (std::optional<RankedGrid> ranked = TryGrid(*spec, machine))
        TryKeepingAttention(grids.emplace_back(*std::move(ranked)), machine);
    }
  }
  std::ranges::stable_sort(grids, {}, Standing);
  TrySchedulesOfLeaders(grids, machine);
  std::ranges::stable_sort(grids, {}, Standing);
  AddSlicedContenders(grids, machine, spec_for);
  std::ranges::stable_sort(grids, {}, Standing);
  return grids;
}

}  // namespace eagerpipe
