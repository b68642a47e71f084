#include "runtime/planner/auto_layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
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
        memory_(spec, ParameterTable(spec.model), MostMerged()),
        rank_bytes_(std::move(rank_bytes)) {}

  // With slices every stage holds a whole sample, so all lack memory alike. A climb from there may skew the
  // split to make up for that, and not find its way back, so another starts with as much recompute as it
  // takes to fit.
  Staging From(const Staging& start) const {
    const auto [found, score] = Climb(start);
    Staging fitting = start;
    for (const Recompute mode : kRecomputes) {
      int64_t shortfall = 0;
      Limits(fitting, &shortfall);
      if (shortfall > 0 && spec_.slices > 1 && spec_.Allows(mode)) std::ranges::fill(fitting.recompute, mode);
    }
    if (fitting.recompute == start.recompute) return found;
    const auto [other, other_score] = Climb(fitting);
    return other_score < score ? other : found;
  }

  // The most live micro-batches or slices that each stage has memory for, and one micro-batch where it has
  // none. A rank's memory goes to its stages in proportion to how long they hold a micro-batch.
  GreedyRules Limits(const Staging& staging, int64_t* shortfall = nullptr) const {
    std::vector<int64_t> spare = rank_bytes_, per_turn(spec_.pp_size);
    const auto bytes = [&](int stage, int live) {
      // An input and a gradient wait with each live micro-batch, and a few more messages are in flight.
      return memory_.Bytes(staging.cuts[stage], staging.cuts[stage + 1], staging.recompute[stage],
                           {SlotsForLive(spec_, live), 2 * live + 8});
    };
    const auto turns = [&](int stage) { return staging.stages() - stage + 1; };
    const int least = spec_.slices;
    for (int stage = 0; stage < staging.stages(); ++stage) {
      spare[staging.stage_rank[stage]] -= bytes(stage, least);
      per_turn[staging.stage_rank[stage]] +=
          turns(stage) * (bytes(stage, 2 * least) - bytes(stage, least)) / least;
    }
    GreedyRules rules{.stage_rank = staging.stage_rank,
                      .micro_batches = spec_.micro_batches,
                      .weight_group = MostMerged(),
                      .buffered = spec_.link_buffers_messages,
                      .slices = spec_.slices};
    for (int stage = 0; stage < staging.stages(); ++stage) {
      const int rank = staging.stage_rank[stage];
      const double more =
          static_cast<double>(spare[rank]) * turns(stage) / static_cast<double>(per_turn[rank]);
      rules.live_limit.push_back(static_cast<int>(std::clamp<double>(least + more, least, rules.units())));
      if (shortfall != nullptr) *shortfall += std::max<int64_t>(0, -spare[rank]);
    }
    return rules;
  }

  const StagingCosts& costs() const { return costs_; }

 private:
  int MostMerged() const { return spec_.deterministic || spec_.slices > 1 ? 1 : kMostMergedWeightGrads; }

  // With its score.
  std::pair<Staging, double> Climb(Staging best) const {
    // Counts, not a clock, bound the search, since every rank must find the same.
    constexpr int kMostTries = 400, kMostMoves = 20'000;
    constexpr int64_t kMostJobs = 12'000'000;
    double time = 0;
    const GreedyRules style = FastestRules(Limits(best), costs_.Of(best), time);
    double best_score = Score(best, style, INFINITY).step;
    const int stages = best.stages(), moves = stages * (stages + 1);
    int64_t jobs = 0;
    // Stops after a whole round of moves that gains nothing.
    for (int move = 0, since_gain = 0, tries = 0;
         since_gain < moves && tries < kMostTries && move < kMostMoves && jobs < kMostJobs;
         ++move, ++since_gain) {
      const int stage = move % stages, distance = move / stages % (stages + 1);
      const std::optional<Staging> next = distance % stages == 0
                                              ? Recomputed(best, stage, 1 + distance / stages)
                                              : Moved(best, stage, (stage + distance) % stages);
      if (!next) continue;
      const GreedyTime score = Score(*next, style, best_score);
      jobs += score.jobs;
      tries += score.jobs > 0 ? 1 : 0;
      if (score.step < best_score) {
        best = *next;
        best_score = score.step;
        since_gain = 0;
      }
    }
    return {best, best_score};
  }

  // No job order can beat this, which rules most moves out cheaply.
  double BusiestRankTime(const Staging& staging, const Costs& costs) const {
    std::vector<double> busy(spec_.pp_size);
    for (int stage = 0; stage < staging.stages(); ++stage) {
      busy[staging.stage_rank[stage]] += static_cast<double>(spec_.units()) *
                                         (costs.stages[stage].total() - costs.stages[stage].merge_saving);
    }
    return std::ranges::max(busy);
  }

  // The step's time, or infinity if it cannot beat `to_beat`. A staging that cannot fit ranks behind all that
  // can, by how much it lacks.
  GreedyTime Score(const Staging& staging, const GreedyRules& style, double to_beat) const {
    const Costs costs = costs_.Of(staging);
    if (BusiestRankTime(staging, costs) >= to_beat) return {INFINITY};
    int64_t shortfall = 0;
    GreedyRules rules = Limits(staging, &shortfall);
    if (shortfall > 0) return {1e15 + static_cast<double>(shortfall)};
    rules.alternate = style.alternate;
    rules.weight_group = style.weight_group;
    return TimeGreedily(rules, costs, to_beat);
  }

  // With the mode that is `steps` on in `kRecomputes`, which wraps round.
  std::optional<Staging> Recomputed(Staging staging, int stage, int steps) const {
    Recompute& mode = staging.recompute[stage];
    mode = kRecomputes[(static_cast<int>(mode) + steps) % kRecomputes.size()];
    return spec_.Allows(mode) ? std::optional(staging) : std::nullopt;
  }

  // Stage `from` loses a layer and stage `to` gains one.
  std::optional<Staging> Moved(Staging staging, int from, int to) const {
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

  // False if a layout that takes `least_step` or more at `machine`'s costs need not be made.
  bool MayLoseTo(double least_step, const MachineCosts& machine) const {
    return !best_ || std::get<0>(rank_) || least_step / (1 + machine.idle_speedup) <= std::get<1>(rank_);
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

// The best split and recompute found for one placement of stages.
struct Candidate {
  Staging staging;
  double step = 0;  // of its greedy job order, which a plan's slots can only slow
  double handicap = 1;
};

absl::StatusOr<Candidate> SearchStaging(const RunSpec& spec, const StagingSearch& search,
                                        const std::vector<int>& stage_rank) {
  constexpr double kMarginForMoreStages = 1.02;  // they mean more messages
  Staging staging{.stage_rank = stage_rank,
                  .recompute = std::vector(stage_rank.size(), spec.recompute_mode())};
  EP_RETURN_IF_ERROR(CheckScheduleSize(staging.stages(), spec.micro_batches, spec.slices));
  if (spec.layer_split.empty()) {
    staging.cuts = EvenCuts(search.costs().LayerTimes(spec.recompute_mode()), staging.stages());
  } else {
    EP_ASSIGN_OR_RETURN(staging.cuts, CutsOfSplit(spec.layer_split, spec.model, staging.stages()));
  }
  Candidate found{.staging = search.From(staging),
                  .handicap = staging.stages() > spec.pp_size ? kMarginForMoreStages : 1};
  FastestRules(search.Limits(found.staging), search.costs().Of(found.staging), found.step);
  return found;
}

// The search works from estimates of message slots, so the real layout may need a little more. It then tries
// again with that much less memory.
absl::StatusOr<Layout> OrderJobs(const RunSpec& spec, const MachineCosts& machine,
                                 const std::vector<MemoryBudget>& budgets, const Staging& staging) {
  constexpr int kAttempts = 4;
  std::vector<int64_t> shares = EqualShares(spec.pp_size, budgets);
  for (int attempt = 1;; ++attempt) {
    const StagingSearch search(spec, machine, shares);
    const Schedule schedule = SearchJobOrder(search.Limits(staging), search.costs().Of(staging));
    EP_ASSIGN_OR_RETURN(Layout layout,
                        LayoutOf(spec, machine, staging, std::vector(spec.schedule_count(), schedule)));
    const MemoryBudget* overfull = MostExceededBudget(layout, budgets);
    if (overfull == nullptr || attempt == kAttempts) return layout;
    const int64_t excess = BytesNeeded(layout, *overfull) - overfull->bytes;
    for (int64_t& share : shares) share -= attempt * excess;
  }
}

absl::StatusOr<Layout> SearchPlacements(const RunSpec& spec, const MachineCosts& machine,
                                        const std::vector<MemoryBudget>& budgets) {
  const StagingSearch search(spec, machine, EqualShares(spec.pp_size, budgets));
  BestLayout best(budgets);
  std::vector<Candidate> candidates;
  for (const std::vector<int>& placement : Placements(spec)) {
    if (absl::StatusOr<Candidate> found = SearchStaging(spec, search, placement); found.ok()) {
      candidates.push_back(*std::move(found));
    } else {
      best.Offer(found.status());
    }
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate& one) { return one.handicap * one.step; });
  for (const Candidate& one : candidates) {
    if (best.MayLoseTo(one.handicap * one.step, machine))
      best.Offer(OrderJobs(spec, machine, budgets, one.staging), one.handicap);
  }
  return std::move(best).Take();
}

// No split of a named schedule that fits has a shorter step. It is far cheaper to find than the layout.
double LeastStep(const RunSpec& spec, const MachineCosts& machine, const std::vector<MemoryBudget>& budgets) {
  const absl::StatusOr<Schedule> schedule = ScheduleOf(spec, spec.schedule);
  if (!schedule.ok() || !CheckCoverage(*schedule).ok()) return 0;  // the layout then says what is wrong
  const StagingCosts costs(spec, machine);
  std::vector<double> times;
  for (int layer = 0; layer < spec.model.layers(); ++layer) {
    const StageCost cost = costs.OfLayer(layer, spec.recompute_mode());
    times.push_back(cost.total() - (schedule->weight_group > 1 ? cost.merge_saving : 0));
  }
  constexpr double kMostOverestimate = 1.05;
  const StageMemory memory(spec, ParameterTable(spec.model), WeightGroupOf({&*schedule, 1}));
  const std::vector<int> live = PeakLiveByStage(*schedule);
  const std::vector<int64_t> shares = EqualShares(spec.pp_size, budgets);
  const bool is_shared = SomeRanksShare(budgets);  // they may then take unequal parts
  const std::optional<Cuts> cuts = Partition(times, schedule->stages(), [&](int stage, int begin, int end) {
    const KeptSlots fewest{live[stage], live[stage] / spec.slices};
    return is_shared || static_cast<double>(memory.Bytes(begin, end, spec.recompute_mode(), {fewest})) <=
                            kMostOverestimate * static_cast<double>(shares[schedule->stage_rank[stage]]);
  });
  if (!cuts) return INFINITY;
  double slowest = std::accumulate(times.begin(), times.end(), 0.0) / spec.pp_size;
  for (int stage = 0; stage < schedule->stages(); ++stage) {
    slowest = std::max(
        slowest, std::accumulate(times.begin() + (*cuts)[stage], times.begin() + (*cuts)[stage + 1], 0.0));
  }
  return static_cast<double>(spec.units()) * slowest;
}

}  // namespace

absl::StatusOr<Layout> SearchLayout(const RunSpec& spec, const MachineCosts& machine,
                                    const std::vector<MemoryBudget>& budgets) {
  EP_RETURN_IF_ERROR(
      CheckAutoSize(spec.pp_size * spec.stages_per_rank.value_or(1), spec.micro_batches, spec.slices));
  // A greedy order has each message arrive just in time, so it is made for a slower link than the idle one
  // that was timed.
  constexpr double kLatencyUnderLoad = 2.5;
  MachineCosts loaded = machine;
  loaded.latency *= kLatencyUnderLoad;
  absl::StatusOr<Layout> found = SearchPlacements(spec, loaded, budgets);
  if (found.ok()) {
    found->machine = machine;
    found->costs.latency = machine.latency;
  }
  BestLayout best(budgets);
  best.Offer(std::move(found));
  for (const std::string& name : ScheduleNames()) {
    RunSpec named = spec;
    named.schedule.name = name;
    for (ScheduleChoice& choice : named.more_schedules) choice.name = name;
    for (const Recompute mode : kRecomputes) {
      named.SetRecompute(mode);
      if (spec.Allows(mode) && best.MayLoseTo(LeastStep(named, machine, budgets), machine))
        best.Offer(MakeLayout(named, machine, budgets));
    }
  }
  return std::move(best).Take();
}

}  // namespace eagerpipe
