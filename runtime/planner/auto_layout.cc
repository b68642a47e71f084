#include "runtime/planner/auto_layout.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "runtime/base/status.h"
#include "runtime/planner/layer_split.h"
#include "runtime/planner/stage_memory.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/job_order_search.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

// Hill-climbs over splits and recompute, for one placement of stages. Greedy job orders judge each candidate.
class StagingSearch {
 public:
  StagingSearch(const RunSpec& spec, const MachineCosts& machine, std::vector<int64_t> rank_bytes)
      : spec_(spec),
        costs_(spec, machine),
        memory_(spec, ParameterTable(spec.model)),
        rank_bytes_(std::move(rank_bytes)) {}

  Staging Climb(Staging best) const {
    constexpr int kMostTries = 400,
                  kMostMoves = 20'000;  // fixed, so that the search's time is linear in the jobs
    double time = 0;
    const GreedyRules style = FastestRules(Limits(best), costs_.Of(best), time);
    double best_score = Score(best, style);
    const int stages = best.stages(), moves = stages * stages;
    // Stops after a whole round of moves that gains nothing.
    for (int move = 0, since_gain = 0, tries = 0;
         since_gain < moves && tries < kMostTries && move < kMostMoves; ++move, ++since_gain) {
      const std::optional<Staging> next =
          Moved(best, move % stages, (move % stages + move / stages) % stages);
      if (!next || BusiestRankTime(*next) >= best_score) continue;
      ++tries;
      if (const double score = Score(*next, style); score < best_score) {
        best = *next;
        best_score = score;
        since_gain = 0;
      }
    }
    return best;
  }

  // The most live micro-batches that each stage has memory for, and 1 where it has none. A rank's memory goes
  // to its stages in proportion to how long they hold a micro-batch.
  GreedyRules Limits(const Staging& staging, int64_t* shortfall = nullptr) const {
    std::vector<int64_t> spare = rank_bytes_, per_turn(spec_.pp_size);
    const auto bytes = [&](int stage, int live) {
      // An input and a gradient wait with each live micro-batch, and a few more messages are in flight.
      return memory_.Bytes(staging.cuts[stage], staging.cuts[stage + 1], staging.recompute[stage],
                           {live, 2 * live + 8});
    };
    const auto turns = [&](int stage) { return staging.stages() - stage + 1; };
    for (int stage = 0; stage < staging.stages(); ++stage) {
      spare[staging.stage_rank[stage]] -= bytes(stage, 1);
      per_turn[staging.stage_rank[stage]] += turns(stage) * (bytes(stage, 1) - bytes(stage, 0));
    }
    GreedyRules rules{.stage_rank = staging.stage_rank,
                      .micro_batches = spec_.micro_batches,
                      .weight_group = spec_.deterministic ? 1 : kMostMergedWeightGrads,
                      .buffered = spec_.link_buffers_messages};
    for (int stage = 0; stage < staging.stages(); ++stage) {
      const int rank = staging.stage_rank[stage];
      const double more =
          static_cast<double>(spare[rank]) * turns(stage) / static_cast<double>(per_turn[rank]);
      rules.live_limit.push_back(static_cast<int>(std::clamp<double>(1 + more, 1, spec_.micro_batches)));
      if (shortfall != nullptr) *shortfall += std::max<int64_t>(0, -spare[rank]);
    }
    return rules;
  }

  const StagingCosts& costs() const { return costs_; }

 private:
  // No job order can beat this, which rules most moves out cheaply.
  double BusiestRankTime(const Staging& staging) const {
    const Costs costs = costs_.Of(staging);
    std::vector<double> busy(spec_.pp_size);
    for (int stage = 0; stage < staging.stages(); ++stage) {
      busy[staging.stage_rank[stage]] +=
          spec_.micro_batches * (costs.stages[stage].total() - costs.stages[stage].merge_saving);
    }
    return std::ranges::max(busy);
  }

  // The step's time. A staging that cannot fit ranks behind all that can, by how much it lacks.
  double Score(const Staging& staging, const GreedyRules& style) const {
    int64_t shortfall = 0;
    GreedyRules rules = Limits(staging, &shortfall);
    if (shortfall > 0) return 1e15 + static_cast<double>(shortfall);
    rules.alternate = style.alternate;
    rules.weight_group = style.weight_group;
    const Costs costs = costs_.Of(staging);
    return StepTime(ScheduleGreedily(rules, costs).busy, costs);
  }

  // Stage `from` loses a layer and stage `to` gains one. If they are one stage, its recompute is switched.
  std::optional<Staging> Moved(Staging staging, int from, int to) const {
    if (from == to) {
      staging.recompute[from].flip();
      return spec_.recompute ? std::nullopt : std::optional(staging);
    }
    for (int cut = std::min(from, to) + 1; cut <= std::max(from, to); ++cut)
      staging.cuts[cut] += from < to ? -1 : 1;
    const Cuts& cuts = staging.cuts;
    const bool valid = std::ranges::is_sorted(cuts) && cuts[1] > 0 && cuts[cuts.size() - 2] < cuts.back();
    return valid && spec_.layer_split.empty() ? std::optional(staging) : std::nullopt;
  }

  const RunSpec& spec_;
  StagingCosts costs_;
  StageMemory memory_;
  std::vector<int64_t> rank_bytes_;
};

// Keeps the fastest layout that fits; of two that are as fast, or that do not fit, the smaller.
class BestLayout {
 public:
  explicit BestLayout(const std::vector<MemoryBudget>& budgets) : budgets_(budgets) {}

  void Offer(absl::StatusOr<Layout> layout, double handicap = 1) {
    if (!layout.ok()) return error_.Update(layout.status());
    const int64_t bytes = layout->FullestArenaBytes();
    const bool fits = MostExceededBudget(*layout, budgets_) == nullptr;
    const std::tuple<bool, double, int64_t> rank{!fits, fits ? handicap * layout->Predict(0).step : 0, bytes};
    if (best_ && rank >= rank_) return;
    best_ = *std::move(layout);
    rank_ = rank;
  }

  absl::StatusOr<Layout> Take() && {
    if (best_) return *std::move(best_);
    return error_;
  }

 private:
  const std::vector<MemoryBudget>& budgets_;
  std::optional<Layout> best_;
  std::tuple<bool, double, int64_t> rank_;
  absl::Status error_;
};

std::vector<std::vector<int>> Placements(const RunSpec& spec) {
  std::optional<int> each = spec.stages_per_rank;
  if (!each && !spec.layer_split.empty())
    each = std::max(1, static_cast<int>(spec.layer_split.size()) / spec.pp_size);
  if (!each && spec.pp_size == 1) each = 1;
  if (!each)
    return {LoopPlacement(spec.pp_size, 1), VPlacement(spec.pp_size, 2), LoopPlacement(spec.pp_size, 2)};
  if (*each == 1) return {LoopPlacement(spec.pp_size, 1)};
  return {VPlacement(spec.pp_size, *each), LoopPlacement(spec.pp_size, *each)};
}

// The search works from estimates of message slots, so the real layout may need a little more. It then tries
// again with that much less memory.
absl::StatusOr<Layout> SearchPlacement(const RunSpec& spec, const MachineCosts& machine,
                                       const std::vector<MemoryBudget>& budgets,
                                       const std::vector<int>& stage_rank) {
  constexpr int kAttempts = 4;
  Staging staging{.stage_rank = stage_rank, .recompute = std::vector(stage_rank.size(), spec.recompute)};
  EP_RETURN_IF_ERROR(CheckScheduleSize(staging.stages(), spec.micro_batches));
  std::vector<int64_t> shares = EqualShares(spec.pp_size, budgets);
  const StagingSearch search(spec, machine, shares);
  if (spec.layer_split.empty()) {
    staging.cuts = Partition(search.costs().LayerTimes(spec.recompute), staging.stages(), [](int, int, int) {
                     return true;
                   }).value();
  } else {
    EP_ASSIGN_OR_RETURN(staging.cuts, CutsOfSplit(spec.layer_split, spec.model, staging.stages()));
  }
  staging = search.Climb(staging);
  for (int attempt = 1;; ++attempt) {
    const Schedule schedule =
        SearchJobOrder(StagingSearch(spec, machine, shares).Limits(staging), search.costs().Of(staging));
    EP_ASSIGN_OR_RETURN(Layout layout,
                        LayoutOf(spec, machine, staging, std::vector(spec.schedule_count(), schedule)));
    const MemoryBudget* overfull = MostExceededBudget(layout, budgets);
    if (overfull == nullptr || attempt == kAttempts) return layout;
    const int64_t excess = BytesNeeded(layout, *overfull) - overfull->bytes;
    for (int64_t& share : shares) share -= attempt * excess;
  }
}

}  // namespace

absl::StatusOr<Layout> SearchLayout(const RunSpec& spec, const MachineCosts& machine,
                                    const std::vector<MemoryBudget>& budgets) {
  EP_RETURN_IF_ERROR(CheckAutoSize(spec.pp_size * spec.stages_per_rank.value_or(1), spec.micro_batches));
  // A greedy order has each message arrive just in time, so it is made for a slower link than the idle one
  // that was timed. More stages mean more messages, so they must also win by a margin.
  constexpr double kLatencyUnderLoad = 2.5, kMarginForMoreStages = 1.02;
  MachineCosts loaded = machine;
  loaded.latency *= kLatencyUnderLoad;
  BestLayout searched(budgets), best(budgets);
  for (const std::vector<int>& placement : Placements(spec)) {
    searched.Offer(SearchPlacement(spec, loaded, budgets, placement),
                   std::ssize(placement) > spec.pp_size ? kMarginForMoreStages : 1);
  }
  absl::StatusOr<Layout> found = std::move(searched).Take();
  if (found.ok()) {
    found->machine = machine;
    found->costs.latency = machine.latency;
  }
  best.Offer(std::move(found));
  for (const std::string& name : ScheduleNames()) {
    RunSpec named = spec;
    named.schedule.name = name;
    for (ScheduleChoice& choice : named.more_schedules) choice.name = name;
    for (const bool recompute : {false, true}) {
      named.recompute = recompute;
      if (recompute || !spec.recompute) best.Offer(MakeLayout(named, machine, budgets));
    }
  }
  return std::move(best).Take();
}

}  // namespace eagerpipe
