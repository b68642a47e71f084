#include "runtime/layout.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "runtime/layer_split.h"
#include "runtime/stage_memory.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

// Transfers are ordered for a slow network, since too high a guess costs almost nothing.
constexpr double kPessimisticGbPerSecond = 3;

absl::StatusOr<Layout> LayoutWithCuts(const RunSpec& spec, const std::vector<Schedule>& schedules,
                                      const std::vector<StageCost>& layer_costs, Cuts cuts) {
  Layout layout{.table = ParameterTable(spec.model), .cuts = std::move(cuts)};
  for (size_t stage = 0; stage + 1 < layout.cuts.size(); ++stage) {
    StageCost& cost = layout.stage_costs.emplace_back(StageCost{0, 0, 0});
    for (int layer = layout.cuts[stage]; layer < layout.cuts[stage + 1]; ++layer) cost += layer_costs[layer];
  }
  const Costs costs{layout.stage_costs, TransferMilliseconds(spec, kPessimisticGbPerSecond)};
  for (size_t i = 0; i < schedules.size(); ++i) {
    EP_ASSIGN_OR_RETURN(
        layout.plans.emplace_back(),
        Lower(schedules[i], costs,
              {spec.ReceiveTimeOf(spec.variants[i % spec.variants.size()]), spec.model.tied_embeddings}));
  }
  for (int rank = 0; rank < spec.ranks; ++rank) {
    const RankState counted(spec, layout.table, layout.cuts, layout.plans, rank, Arena());
    std::vector<MemoryUse>& memory = layout.memory.emplace_back();
    for (int plan = 0; plan < std::ssize(layout.plans); ++plan) memory.push_back(counted.memory(plan));
  }
  return layout;
}

int64_t BytesNeeded(const Layout& layout, const MemoryRoom& room) {
  int64_t needed = 0;
  for (const int rank : room.ranks) needed += layout.ArenaBytes(rank);
  return needed;
}

const MemoryRoom* FirstOverfullRoom(const Layout& layout, const std::vector<MemoryRoom>& rooms) {
  const auto found = std::ranges::find_if(
      rooms, [&](const MemoryRoom& room) { return BytesNeeded(layout, room) > room.bytes; });
  return found == rooms.end() ? nullptr : &*found;
}

std::vector<int64_t> EqualShares(int ranks, const std::vector<MemoryRoom>& rooms) {
  std::vector<int64_t> shares(ranks, std::numeric_limits<int64_t>::max());
  for (const MemoryRoom& room : rooms) {
    for (const int rank : room.ranks)
      shares[rank] = std::min(shares[rank], room.bytes / std::ssize(room.ranks));
  }
  return shares;
}

// A change of flags that saves memory. `apply` returns false if it changes nothing.
struct Remedy {
  const char* flags;
  std::function<bool(RunSpec&)> apply;
};

std::vector<Remedy> Remedies() {
  return {
      {"no --layer-split", [](RunSpec& spec) { return !std::exchange(spec.layer_split, {}).empty(); }},
      {"--schedule 1f1b",
       [](RunSpec& spec) {
         const auto old = std::exchange(spec.variants, {{.schedule = "1f1b"}});
         return old.size() > 1 || old[0].schedule != "1f1b";
       }},
      {"--micro-batch-size 1 with more --micro-batches",
       [](RunSpec& spec) {
         spec.micro_batches *= spec.micro_batch_size;
         return std::exchange(spec.micro_batch_size, 1) != 1;
       }},
      {"--recompute", [](RunSpec& spec) { return !std::exchange(spec.recompute, true); }},
  };
}

// Each remedy that is enough alone; failing that, the first few that are enough together.
std::string SuggestFlags(const RunSpec& spec, const DeviceModel& device,
                         const std::vector<MemoryRoom>& rooms) {
  const auto fits = [&](const RunSpec& changed) {
    const absl::StatusOr<Layout> layout = MakeLayout(changed, device, rooms);
    return layout.ok() && FirstOverfullRoom(*layout, rooms) == nullptr;
  };
  std::vector<std::string> flags;
  for (const Remedy& remedy : Remedies()) {
    if (RunSpec changed = spec; remedy.apply(changed) && fits(changed)) flags.emplace_back(remedy.flags);
  }
  if (!flags.empty()) return "It would fit with " + absl::StrJoin(flags, ", or with ") + ".";
  RunSpec changed = spec;
  for (const Remedy& remedy : Remedies()) {
    if (!remedy.apply(changed)) continue;
    flags.emplace_back(remedy.flags);
    if (fits(changed)) return "It would fit with " + absl::StrJoin(flags, " and ") + ".";
  }
  return "Even --schedule 1f1b --micro-batch-size 1 --recompute would not fit: use more GPUs or a shorter "
         "--seq-length.";
}

}  // namespace

int64_t Layout::ArenaBytes(int rank) const {
  return std::ranges::max(memory[rank], {}, &MemoryUse::total).total();
}

absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryRoom>& rooms) {
  EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  std::vector<Schedule> schedules;
  for (const Variant& variant : spec.variants) {
    EP_ASSIGN_OR_RETURN(schedules.emplace_back(),
                        BuildSchedule(variant.schedule, spec.ranks, spec.micro_batches));
    if (schedules.back().ranks() != spec.ranks || schedules.back().stage_rank != schedules[0].stage_rank) {
      return Invalid("schedule %s does not place its stages on the %d ranks as this run needs",
                     variant.schedule, spec.ranks);
    }
  }
  if (spec.evaluates) schedules.push_back(ForwardsOf(schedules[0]));
  const int stages = schedules[0].stages();
  const std::vector<StageCost> layer_costs = LayerCosts(spec, device);
  if (!spec.layer_split.empty()) {
    EP_ASSIGN_OR_RETURN(Cuts cuts, CutsOfSplit(spec.layer_split, spec.model, stages));
    return LayoutWithCuts(spec, schedules, layer_costs, std::move(cuts));
  }

  std::vector<double> layer_times(layer_costs.size());
  std::ranges::transform(layer_costs, layer_times.begin(), &StageCost::total);
  EP_ASSIGN_OR_RETURN(Layout fastest,
                      LayoutWithCuts(spec, schedules, layer_costs,
                                     *Partition(layer_times, stages, [](int, int, int) { return true; })));
  if (FirstOverfullRoom(fastest, rooms) == nullptr) return fastest;

  const StageMemory memory(spec, fastest.table, fastest.plans);
  const std::vector<int64_t> shares = EqualShares(spec.ranks, rooms);
  const std::vector<int>& stage_rank = schedules[0].stage_rank;
  std::optional<Cuts> fitting = Partition(layer_times, stages, [&](int stage, int begin, int end) {
    return memory.Bytes(stage, begin, end) <=
           shares[stage_rank[stage]] / std::ranges::count(stage_rank, stage_rank[stage]);
  });
  if (!fitting) return fastest;
  return LayoutWithCuts(spec, schedules, layer_costs, *std::move(fitting));
}

absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const DeviceModel& device,
                       const std::vector<MemoryRoom>& rooms) {
  const MemoryRoom* room = FirstOverfullRoom(layout, rooms);
  if (room == nullptr) return absl::OkStatus();
  const int fullest = std::ranges::max(room->ranks, {}, [&](int rank) { return layout.ArenaBytes(rank); });
  const std::vector<int>& stage_rank = layout.plans[0].stage_rank;
  const std::string together = room->ranks.size() == 1
                                   ? ""
                                   : absl::StrFormat(" and %d ranks together need %s", room->ranks.size(),
                                                     FormatBytes(BytesNeeded(layout, *room)));
  return absl::ResourceExhaustedError(
      absl::StrFormat("not enough memory: stage %d on rank %d needs %s%s, but %s has room for %s. %s",
                      std::ranges::find(stage_rank, fullest) - stage_rank.begin(), fullest,
                      FormatBytes(layout.ArenaBytes(fullest)), together, room->name, FormatBytes(room->bytes),
                      SuggestFlags(spec, device, rooms)));
}

std::string FormatBytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 102.4 ? absl::StrFormat("%.1f MiB", mebibytes)
                           : absl::StrFormat("%.2f GiB", mebibytes / 1024);
}

}  // namespace eagerpipe
