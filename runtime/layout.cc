#include "runtime/layout.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/device/status.h"
#include "runtime/auto_layout.h"
#include "runtime/layer_split.h"
#include "runtime/stage_memory.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

// With several stages on a rank, an even split of stages is an even split of ranks too.
absl::StatusOr<Layout> FastestThatFits(const RunSpec& spec, const MachineCosts& machine, Staging staging,
                                       const std::vector<Schedule>& schedules,
                                       const std::vector<MemoryRoom>& rooms) {
  const std::vector<double> layer_times = StagingCosts(spec, machine).LayerTimes(spec.recompute);
  staging.cuts = Partition(layer_times, staging.stages(), [](int, int, int) { return true; }).value();
  EP_ASSIGN_OR_RETURN(Layout fastest, LayoutOf(spec, machine, staging, schedules));
  if (MostOverfullRoom(fastest, rooms) == nullptr) return fastest;

  const StageMemory memory(spec, fastest.table, std::ranges::any_of(schedules, DefersWeightGrads));
  const std::vector<StageSlots> slots = SlotsOf(fastest.plans);
  const std::vector<int64_t> shares = EqualShares(spec.ranks, rooms);
  // A rank's stages keep their proportions of its memory.
  std::vector<double> room(staging.stages()), rank_bytes(spec.ranks);
  for (int stage = 0; stage < staging.stages(); ++stage) {
    room[stage] = static_cast<double>(
        memory.Bytes(staging.cuts[stage], staging.cuts[stage + 1], spec.recompute, slots[stage]));
    rank_bytes[staging.stage_rank[stage]] += room[stage];
  }
  std::optional<Cuts> fitting = Partition(layer_times, staging.stages(), [&](int stage, int begin, int end) {
    const int rank = staging.stage_rank[stage];
    return static_cast<double>(memory.Bytes(begin, end, spec.recompute, slots[stage])) <=
           room[stage] / rank_bytes[rank] * static_cast<double>(shares[rank]);
  });
  if (!fitting) return fastest;
  staging.cuts = *std::move(fitting);
  EP_ASSIGN_OR_RETURN(Layout layout, LayoutOf(spec, machine, staging, schedules));
  layout.split_yields_to_memory = true;
  return layout;
}

}  // namespace

Timeline Layout::Predict(int variant) const {
  Timeline all_busy = Simulate(plans[variant], costs, Rules::kSlots).value();
  if (machine.idle_speedup == 0) return all_busy;
  Costs faster = costs;
  for (StageCost& stage : faster.stages) stage.Scale(1 / (1 + machine.idle_speedup * all_busy.bubble));
  return Simulate(plans[variant], faster, Rules::kSlots).value();
}

int64_t Layout::ArenaBytes(int rank) const {
  return std::ranges::max(memory[rank], {}, &MemoryUse::total).total();
}

absl::StatusOr<Schedule> ScheduleOf(const RunSpec& spec, const Variant& variant) {
  EP_ASSIGN_OR_RETURN(Schedule schedule,
                      variant.given ? *variant.given
                                    : BuildSchedule(variant.schedule, {spec.ranks, spec.micro_batches,
                                                                       spec.stages_per_rank.value_or(2)}));
  if (schedule.ranks() != spec.ranks || schedule.micro_batches != spec.micro_batches) {
    return Invalid("schedule %s is for %d ranks and %d micro-batches, but the run has %d and %d",
                   variant.schedule, schedule.ranks(), schedule.micro_batches, spec.ranks,
                   spec.micro_batches);
  }
  if (spec.stages_per_rank && schedule.stages() != *spec.stages_per_rank * spec.ranks) {
    return Invalid(
        "schedule %s has %d stages on %d ranks, not --stages-per-rank %d; interleaved and auto take any "
        "number",
        variant.schedule, schedule.stages(), spec.ranks, *spec.stages_per_rank);
  }
  return schedule;
}

absl::StatusOr<Layout> LayoutOf(const RunSpec& spec, const MachineCosts& machine, const Staging& staging,
                                std::vector<Schedule> schedules) {
  if (spec.evaluates) schedules.push_back(ForwardsOf(schedules[0]));
  Layout layout{.table = ParameterTable(spec.model),
                .staging = staging,
                .machine = machine,
                .costs = StagingCosts(spec, machine).Of(staging),
                .schedules = std::move(schedules)};
  for (const Schedule& schedule : layout.schedules) {
    const Variant& variant = spec.variants[layout.plans.size() % spec.variants.size()];
    absl::StatusOr<Plan> plan = Lower(schedule, layout.costs,
                                      {spec.ReceiveTimeOf(variant), spec.model.tied_embeddings,
                                       !spec.deterministic, spec.tensor_ranks > 1});
    const absl::Status status =
        plan.ok() && spec.deterministic ? CheckGradientOrder(schedule) : plan.status();
    if (!status.ok()) return WithContext(variant.schedule, WithGrid(status, schedule));
    layout.plans.push_back(*std::move(plan));
  }
  CountMemory(spec, layout);
  return layout;
}

void CountMemory(const RunSpec& spec, Layout& layout) {
  layout.memory.assign(spec.ranks, {});
  for (int rank = 0; rank < spec.ranks; ++rank) {
    const GridPlace place = spec.grid().PlaceOf(spec.grid().PipelineOf(0).RankAt(rank));
    const RankState counted(spec, layout.table, layout.staging, layout.plans, place, Arena());
    for (int plan = 0; plan < std::ssize(layout.plans); ++plan)
      layout.memory[rank].push_back(counted.memory(plan));
  }
}

absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const MachineCosts& machine,
                                  const std::vector<MemoryRoom>& rooms) {
  EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  if (std::ranges::all_of(spec.variants, &Variant::is_auto)) return SearchLayout(spec, machine, rooms);
  std::vector<Schedule> schedules;
  for (const Variant& variant : spec.variants) {
    EP_ASSIGN_OR_RETURN(schedules.emplace_back(), ScheduleOf(spec, variant));
    if (schedules.back().stage_rank != schedules[0].stage_rank) {
      return Invalid("schedules %s and %s place their stages differently, so they cannot share weights",
                     spec.variants[0].schedule, variant.schedule);
    }
  }
  // A file may name no job of some stage, which then has no rank.
  if (const absl::Status coverage = CheckCoverage(schedules[0]); !coverage.ok())
    return WithContext(spec.variants[0].schedule, WithGrid(coverage, schedules[0]));
  Staging staging{.stage_rank = schedules[0].stage_rank,
                  .recompute = std::vector(schedules[0].stages(), spec.recompute)};
  if (spec.layer_split.empty()) return FastestThatFits(spec, machine, staging, schedules, rooms);
  EP_ASSIGN_OR_RETURN(staging.cuts, CutsOfSplit(spec.layer_split, spec.model, staging.stages()));
  return LayoutOf(spec, machine, staging, schedules);
}

absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryRoom>& rooms) {
  return MakeLayout(spec, PredictCosts(spec, device, LinkSpeeds()), rooms);
}

int64_t BytesNeeded(const Layout& layout, const MemoryRoom& room) {
  int64_t needed = 0;
  for (const int rank : room.ranks) needed += layout.ArenaBytes(rank);
  return needed;
}

const MemoryRoom* MostOverfullRoom(const Layout& layout, const std::vector<MemoryRoom>& rooms) {
  const auto excess = [&](const MemoryRoom& room) { return BytesNeeded(layout, room) - room.bytes; };
  const auto worst = std::ranges::max_element(rooms, {}, excess);
  return worst != rooms.end() && excess(*worst) > 0 ? &*worst : nullptr;
}

std::vector<int64_t> EqualShares(int ranks, const std::vector<MemoryRoom>& rooms) {
  std::vector<int64_t> shares(ranks, std::numeric_limits<int64_t>::max());
  for (const MemoryRoom& room : rooms) {
    for (const int rank : room.ranks)
      shares[rank] = std::min(shares[rank], room.bytes / std::ssize(room.ranks));
  }
  return shares;
}

}  // namespace eagerpipe
