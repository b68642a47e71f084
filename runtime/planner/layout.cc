#include "runtime/planner/layout.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/base/status.h"
#include "runtime/planner/auto_layout.h"
#include "runtime/planner/layer_split.h"
#include "runtime/planner/stage_memory.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

// With several stages on a rank, an even split of stages is an even split of ranks too.
absl::StatusOr<Layout> FastestThatFits(const RunSpec& spec, const MachineCosts& machine, Staging staging,
                                       const std::vector<Schedule>& schedules,
                                       const std::vector<MemoryBudget>& budgets) {
  const std::vector<double> layer_times = StagingCosts(spec, machine).LayerTimes(spec.recompute_mode());
  staging.cuts = EvenCuts(layer_times, staging.stages());
  EP_ASSIGN_OR_RETURN(Layout fastest, LayoutOf(spec, machine, staging, schedules));
  if (MostExceededBudget(fastest, budgets) == nullptr) return fastest;

  // Each rank's memory is divided among its stages as the fastest split would have used it. Then the
  // partitioner looks for the fastest split in which every stage stays within its part.
  const StageMemory memory(spec, fastest.table, WeightGroupOf(schedules));
  const std::vector<StageSlots> slots = SlotsOf(fastest.plans);
  const std::vector<int64_t> shares = EqualShares(spec.pp_size, budgets);
  std::vector<double> stage_bytes(staging.stages()), rank_bytes(spec.pp_size);
  for (int stage = 0; stage < staging.stages(); ++stage) {
    stage_bytes[stage] = static_cast<double>(
        memory.Bytes(staging.cuts[stage], staging.cuts[stage + 1], spec.recompute_mode(), slots[stage]));
    rank_bytes[staging.stage_rank[stage]] += stage_bytes[stage];
  }
  std::optional<Cuts> fitting = Partition(layer_times, staging.stages(), [&](int stage, int begin, int end) {
    const int rank = staging.stage_rank[stage];
    return static_cast<double>(memory.Bytes(begin, end, spec.recompute_mode(), slots[stage])) <=
           stage_bytes[stage] / rank_bytes[rank] * static_cast<double>(shares[rank]);
  });
  if (!fitting) return fastest;
  staging.cuts = *std::move(fitting);
  EP_ASSIGN_OR_RETURN(Layout layout, LayoutOf(spec, machine, staging, schedules));
  layout.split_yields_to_memory = true;
  return layout;
}

}  // namespace

Timeline Layout::Predict(int plan_index) const {
  Timeline all_busy = Simulate(plans[plan_index], costs, Rules::kSlots).value();
  if (machine.idle_speedup == 0) return all_busy;
  Costs faster = costs;
  for (StageCost& stage : faster.stages) stage.Scale(1 / (1 + machine.idle_speedup * all_busy.bubble));
  return Simulate(plans[plan_index], faster, Rules::kSlots).value();
}

absl::StatusOr<Schedule> ScheduleOf(const RunSpec& spec, const ScheduleChoice& choice) {
  EP_ASSIGN_OR_RETURN(Schedule schedule,
                      choice.given
                          ? *choice.given
                          : BuildSchedule(choice.name, {spec.pp_size, spec.micro_batches,
                                                        spec.stages_per_rank.value_or(2), spec.slices}));
  if (schedule.ranks() != spec.pp_size || schedule.micro_batches != spec.micro_batches) {
    return Invalid("schedule %s is for %d ranks and %d micro-batches, but the run has %d and %d", choice.name,
                   schedule.ranks(), schedule.micro_batches, spec.pp_size, spec.micro_batches);
  }
  if (schedule.slices != spec.slices && schedule.slices > 1) {
    return Invalid("schedule %s is for %d slices, not --sequence-slices %d", choice.name, schedule.slices,
                   spec.slices);
  }
  if (schedule.slices != spec.slices) {
    return Invalid(
        "schedule %s cannot take --sequence-slices; fthenb, 1f1b, eager1f1b, zb-h1, zb-h2 and auto can%s",
        choice.name, choice.given ? ", and so can a file whose jobs name their slice, as in 2F0.3" : "");
  }
  if (spec.stages_per_rank && schedule.stages() != *spec.stages_per_rank * spec.pp_size) {
    return Invalid(
        "schedule %s has %d stages on %d ranks, not --stages-per-rank %d; interleaved and auto take any "
        "number",
        choice.name, schedule.stages(), spec.pp_size, *spec.stages_per_rank);
  }
  return schedule;
}

absl::StatusOr<Layout> LayoutOf(const RunSpec& spec, const MachineCosts& machine, const Staging& staging,
                                std::vector<Schedule> schedules) {
  if (spec.evaluates) schedules.push_back(ForwardsOf(schedules[0]));
  if (!spec.trains) schedules = {schedules.back()};
  Layout layout{{ParameterTable(spec.model), staging, std::move(schedules)},
                machine,
                StagingCosts(spec, machine).Of(staging)};
  const std::vector<ScheduleChoice> choices = spec.Schedules();
  for (const Schedule& schedule : layout.schedules) {
    const ScheduleChoice& choice =
        choices[layout.plans.size() % choices.size()];  // evaluation's is the first
    absl::StatusOr<Plan> plan = Lower(
        schedule, layout.costs,
        {spec.ReceiveTimeOf(choice), TrainsTiedWeight(spec.model), !spec.deterministic, spec.tp_size > 1});
    const absl::Status status =
        plan.ok() && spec.deterministic ? CheckGradientOrder(schedule) : plan.status();
    if (!status.ok()) return WithContext(choice.name, WithGrid(status, schedule));
    layout.plans.push_back(*std::move(plan));
  }
  CountMemory(spec, layout);
  return layout;
}

void CountMemory(const RunSpec& spec, Layout& layout) {
  layout.memory.assign(spec.pp_size, {});
  for (int rank = 0; rank < spec.pp_size; ++rank) {
    const GridPlace place = spec.grid().PlaceOf(spec.grid().PipelineOf(0).RankAt(rank));
    const RankState counted(spec, layout.table, layout.staging, layout.plans, place, Arena());
    for (int plan = 0; plan < std::ssize(layout.plans); ++plan)
      layout.memory[rank].push_back(counted.memory(plan));
  }
}

absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const MachineCosts& machine,
                                  const std::vector<MemoryBudget>& budgets) {
  EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  const std::vector<ScheduleChoice> choices = spec.Schedules();
  if (std::ranges::all_of(choices, &ScheduleChoice::is_auto)) return SearchLayout(spec, machine, budgets);
  std::vector<Schedule> schedules;
  for (const ScheduleChoice& choice : choices) {
    EP_ASSIGN_OR_RETURN(schedules.emplace_back(), ScheduleOf(spec, choice));
    if (schedules.back().stage_rank != schedules[0].stage_rank) {
      return Invalid("schedules %s and %s place their stages differently, so they cannot share weights",
                     spec.schedule.name, choice.name);
    }
  }
  // A file may name no job of some stage, which then has no rank.
  if (const absl::Status coverage = CheckCoverage(schedules[0]); !coverage.ok())
    return WithContext(spec.schedule.name, WithGrid(coverage, schedules[0]));
  Staging staging{.stage_rank = schedules[0].stage_rank,
                  .recompute = std::vector(schedules[0].stages(), spec.recompute_mode())};
  if (spec.layer_split.empty()) return FastestThatFits(spec, machine, staging, schedules, budgets);
  EP_ASSIGN_OR_RETURN(staging.cuts, CutsOfSplit(spec.layer_split, spec.model, staging.stages()));
  return LayoutOf(spec, machine, staging, schedules);
}

absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryBudget>& budgets) {
  return MakeLayout(spec, PredictCosts(spec, device, LinkSpeeds()), budgets);
}

int64_t BytesNeeded(const Layout& layout, const MemoryBudget& budget) {
  int64_t needed = 0;
  for (const int rank : budget.ranks) needed += layout.ArenaBytes(rank);
  return needed;
}

const MemoryBudget* MostExceededBudget(const Layout& layout, const std::vector<MemoryBudget>& budgets) {
  const auto excess = [&](const MemoryBudget& budget) { return BytesNeeded(layout, budget) - budget.bytes; };
  const auto worst = std::ranges::max_element(budgets, {}, excess);
  return worst != budgets.end() && excess(*worst) > 0 ? &*worst : nullptr;
}

bool SomeRanksShare(const std::vector<MemoryBudget>& budgets) {
  return std::ranges::any_of(budgets, [](const MemoryBudget& budget) { return budget.ranks.size() > 1; });
}

std::vector<int64_t> EqualShares(int ranks, const std::vector<MemoryBudget>& budgets) {
  std::vector<int64_t> shares(ranks, std::numeric_limits<int64_t>::max());
  for (const MemoryBudget& budget : budgets) {
    for (const int rank : budget.ranks)
      shares[rank] = std::min(shares[rank], budget.bytes / std::ssize(budget.ranks));
  }
  return shares;
}

}  // namespace eagerpipe
