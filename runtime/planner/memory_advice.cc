#include "runtime/planner/memory_advice.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

bool DropLayerSplit(RunSpec& spec) { return !std::exchange(spec.layer_split, {}).empty(); }

bool Use1f1b(RunSpec& spec) {
  const bool had_several = !std::exchange(spec.more_schedules, {}).empty();
  const bool changes = had_several || spec.schedule.name != "1f1b";
  spec.schedule = {.name = "1f1b", .overlap = had_several || spec.schedule.overlap};
  spec.stages_per_rank.reset();
  return changes;
}

bool SplitMicroBatches(RunSpec& spec) {
  spec.micro_batches *= spec.micro_batch_size;
  return std::exchange(spec.micro_batch_size, 1) != 1;
}

bool UseRecompute(RunSpec& spec) { return !std::exchange(spec.recompute, true); }

// Each saving that is enough alone; failing that, the first few that are enough together.
std::string SuggestFlags(const RunSpec& spec, const MachineCosts& machine,
                         const std::vector<MemoryBudget>& budgets) {
  const auto fits = [&](const RunSpec& changed) {
    const absl::StatusOr<Layout> layout = MakeLayout(changed, machine, budgets);
    return layout.ok() && MostExceededBudget(*layout, budgets) == nullptr;
  };
  std::vector<std::string> flags;
  for (const MemorySaving& saving : MemorySavings()) {
    if (RunSpec changed = spec; saving.apply(changed) && fits(changed)) flags.emplace_back(saving.flags);
  }
  if (!flags.empty()) return "It would fit with " + absl::StrJoin(flags, ", or with ") + ".";
  RunSpec changed = spec;
  for (const MemorySaving& saving : MemorySavings()) {
    if (!saving.apply(changed)) continue;
    flags.emplace_back(saving.flags);
    if (fits(changed)) return "It would fit with " + absl::StrJoin(flags, " and ") + ".";
  }
  return "Even --schedule 1f1b --micro-batch-size 1 --recompute would not fit: use more GPUs or a shorter "
         "--seq-length.";
}

}  // namespace

std::span<const MemorySaving> MemorySavings() {
  static constexpr std::array kSavings = {
      MemorySaving{"no --layer-split", DropLayerSplit},
      MemorySaving{"--schedule 1f1b", Use1f1b},
      MemorySaving{"--micro-batch-size 1 with more --micro-batches", SplitMicroBatches, true},
      MemorySaving{"--recompute", UseRecompute},
  };
  return kSavings;
}

absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const std::vector<MemoryBudget>& budgets) {
  const MemoryBudget* budget = MostExceededBudget(layout, budgets);
  if (budget == nullptr) return absl::OkStatus();
  const int fullest = std::ranges::max(budget->ranks, {}, [&](int rank) { return layout.ArenaBytes(rank); });
  const std::vector<int>& stage_rank = layout.plans[0].stage_rank;
  const std::string together = budget->ranks.size() == 1
                                   ? ""
                                   : absl::StrFormat(" and %d ranks together need %s", budget->ranks.size(),
                                                     FormatBytes(BytesNeeded(layout, *budget)));
  return absl::ResourceExhaustedError(absl::StrFormat(
      "not enough memory: stage %d on rank %d needs %s%s, but %s has room for %s. %s",
      std::ranges::find(stage_rank, fullest) - stage_rank.begin(), spec.grid().PipelineOf(0).RankAt(fullest),
      FormatBytes(layout.ArenaBytes(fullest)), together, budget->name, FormatBytes(budget->bytes),
      SuggestFlags(spec, layout.machine, budgets)));
}

std::vector<MemoryBudget> WithMemoryLimit(std::optional<int64_t> bytes, int pp_size,
                                          std::vector<MemoryBudget> budgets) {
  for (int rank = 0; bytes && rank < pp_size; ++rank)
    budgets.insert(budgets.begin() + rank, {"--memory-limit-gib", {rank}, *bytes});
  return budgets;
}

}  // namespace eagerpipe
