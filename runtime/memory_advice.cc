#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "runtime/layout.h"

namespace eagerpipe {
namespace {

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
         spec.stages_per_rank.reset();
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
std::string SuggestFlags(const RunSpec& spec, const MachineCosts& machine,
                         const std::vector<MemoryRoom>& rooms) {
  const auto fits = [&](const RunSpec& changed) {
    const absl::StatusOr<Layout> layout = MakeLayout(changed, machine, rooms);
    return layout.ok() && MostOverfullRoom(*layout, rooms) == nullptr;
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

absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const std::vector<MemoryRoom>& rooms) {
  const MemoryRoom* room = MostOverfullRoom(layout, rooms);
  if (room == nullptr) return absl::OkStatus();
  const int fullest = std::ranges::max(room->ranks, {}, [&](int rank) { return layout.ArenaBytes(rank); });
  const std::vector<int>& stage_rank = layout.plans[0].stage_rank;
  const std::string together = room->ranks.size() == 1
                                   ? ""
                                   : absl::StrFormat(" and %d ranks together need %s", room->ranks.size(),
                                                     FormatBytes(BytesNeeded(layout, *room)));
  return absl::ResourceExhaustedError(absl::StrFormat(
      "not enough memory: stage %d on rank %d needs %s%s, but %s has room for %s. %s",
      std::ranges::find(stage_rank, fullest) - stage_rank.begin(), spec.grid().PipelineOf(0).RankAt(fullest),
      FormatBytes(layout.ArenaBytes(fullest)), together, room->name, FormatBytes(room->bytes),
      SuggestFlags(spec, layout.machine, rooms)));
}

std::string FormatBytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 102.4 ? absl::StrFormat("%.1f MiB", mebibytes)
                           : absl::StrFormat("%.2f GiB", mebibytes / 1024);
}

}  // namespace eagerpipe
