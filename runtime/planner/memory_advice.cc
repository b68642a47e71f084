#include "runtime/planner/memory_advice.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/strings/str_join.h"
#include "models/layers/tuning.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/engine/cluster.h"
#include "runtime/planner/slice_search.h"

namespace eagerpipe {
namespace {

std::string DropLayerSplit(RunSpec& spec) {
  return std::exchange(spec.layer_split, {}).empty() ? "" : "no --layer-split";
}

std::string Use1f1b(RunSpec& spec) {
  if (spec.schedule.is_default) return "";  // it gives way by itself
  const bool had_several = !std::exchange(spec.more_schedules, {}).empty();
  const bool changes = had_several || spec.schedule.name != "1f1b";
  spec.schedule = {.name = "1f1b", .overlap = had_several || spec.schedule.overlap};
  spec.stages_per_rank.reset();
  return changes ? "--schedule 1f1b" : "";
}

std::string SplitMicroBatches(RunSpec& spec) {
  spec.micro_batches *= spec.micro_batch_size;
  return std::exchange(spec.micro_batch_size, 1) == 1 ? "" : "--micro-batch-size 1 with more --micro-batches";
}

std::string UseRecompute(RunSpec& spec) {
  const bool kept_attention = std::exchange(spec.keep_attention, false);
  if (std::exchange(spec.recompute, true)) return kept_attention ? "no --keep-attention" : "";
  return kept_attention ? "--recompute in place of --keep-attention" : "--recompute";
}

// It is not among `MemorySavings`, since with few ranks or wide keys it takes more memory than it saves.
std::string UseSlices(RunSpec& spec) {
  const int slices = MostUsefulSlices(spec);
  if (slices <= spec.slices) return "";
  spec.slices = slices;
  return absl::StrCat("--sequence-slices ", slices);
}

// A pasted Megatron-LM command line would make further ranks data-parallel, so the sizes are spelt out.
std::string GridFlags(const RunSpec& spec) {
  return absl::StrCat(spec.grid().size(), " ranks at --pipeline-model-parallel-size ", spec.pp_size,
                      spec.tp_size > 1 ? absl::StrCat(" --tensor-model-parallel-size ", spec.tp_size) : "");
}

std::string WidenTensorGroups(RunSpec& spec) {
  constexpr int kLargestTensorGroup = 8;  // that stays inside a usual host
  if (2 * spec.tp_size > kLargestTensorGroup ||
      !CheckTpSize(spec.model, spec.tokens(), 2 * spec.tp_size).ok())
    return "";
  spec.tp_size *= 2;
  return GridFlags(spec);
}

// More stages while each gets a block, and then larger tensor-parallel groups.
std::string DoubleRanks(RunSpec& spec) {
  const bool has_fixed_stages = spec.schedule.given || !spec.layer_split.empty();
  if (has_fixed_stages || 2 * spec.pp_size > spec.model.blocks()) return WidenTensorGroups(spec);
  spec.pp_size *= 2;
  return GridFlags(spec);
}

std::string ShortenSequence(RunSpec& spec) {
  constexpr int kShortestWorthAdvising = 256;
  if (spec.seq <= kShortestWorthAdvising) return "";
  spec.seq = static_cast<int>(std::bit_floor(static_cast<unsigned>(spec.seq - 1)));
  return absl::StrCat("--seq-length ", spec.seq);
}

std::string UseLora(RunSpec& spec) {
  constexpr int kUsualRank = 16;
  if (spec.model.tuning.is_partial() || !spec.trains) return "";
  spec.model = Tuned(spec.model, {.lora_rank = kUsualRank, .lora_alpha = kUsualRank}).value();
  return absl::StrCat("--lora-rank ", kUsualRank);
}

// A run with some savings, and their flags.
struct Saved {
  RunSpec spec;
  std::vector<std::string> flags;

  bool Take(const MemorySaving& saving) {
    const std::string added = saving.apply(spec);
    if (!added.empty()) flags.push_back(added);
    return !added.empty();
  }
  std::string Text() const { return absl::StrJoin(flags, " and "); }
};

class Adviser {
 public:
  Adviser(const RunSpec& spec, const std::vector<MemoryBudget>& budgets) : spec_(spec), budgets_(budgets) {}

  // Each saving that keeps the run and is enough alone; failing that, the first few that are enough together.
  std::vector<std::string> WaysForThisRun() const {
    std::vector<std::string> ways;
    for (const MemorySaving& saving : MemorySavings()) {
      if (Saved saved{spec_}; KeepsRun(saving) && saved.Take(saving) && Fits(saved.spec))
        ways.push_back(saved.Text());
    }
    if (ways.empty() && Fits(Leanest(spec_))) ways.push_back(WithEnoughSavings({spec_}).Text());
    if (Saved sliced{spec_};
        sliced.Take({UseSlices}) && Fits(ways.empty() ? Leanest(sliced.spec) : sliced.spec))
      ways.push_back(WithEnoughSavings(sliced).Text());
    return ways;
  }

  // Each of the other savings, taken as far as it must be; failing that, several together.
  std::vector<std::string> WaysForAnotherRun() const {
    std::vector<std::string> ways;
    for (const MemorySaving& saving : MemorySavings()) {
      if (Saved saved{spec_}; !KeepsRun(saving) && TakeUntilItFits(saving, saved))
        ways.push_back(WithEnoughSavings(saved).Text());
    }
    ways.erase(std::ranges::unique(ways).begin(), ways.end());
    Saved saved{spec_};
    for (const MemorySaving& saving : MemorySavings()) {
      if (!ways.empty() || KeepsRun(saving)) continue;
      Saved more = saved;
      if (TakeUntilItFits(saving, more)) ways.push_back(WithEnoughSavings(more).Text());
      if (BudgetsFor(more.spec)) saved = std::move(more);
    }
    return ways;
  }

 private:
  static bool KeepsRun(const MemorySaving& saving) { return saving.cost != MemorySaving::kAnotherRun; }

  static RunSpec Leanest(RunSpec spec) {
    for (const MemorySaving& saving : MemorySavings()) {
      if (KeepsRun(saving)) saving.apply(spec);
    }
    return spec;
  }

  // Whether `saved` then fits, with all the savings that keep a run.
  bool TakeUntilItFits(const MemorySaving& saving, Saved& saved) const {
    for (bool is_first = true; saved.Take(saving); is_first = false) {
      if (!is_first) saved.flags.erase(saved.flags.end() - 2);  // the notch before
      if (Fits(Leanest(saved.spec))) return true;
    }
    return false;
  }

  Saved WithEnoughSavings(Saved saved) const {
    for (const MemorySaving& saving : MemorySavings()) {
      if (Saved more = saved; KeepsRun(saving) && more.Take(saving)) {
        if (Fits(saved.spec)) break;
        saved = std::move(more);
      }
    }
    return saved;
  }

  // Further ranks are taken to have as much memory as the poorest has. Nothing, where ranks share memory.
  std::optional<std::vector<MemoryBudget>> BudgetsFor(const RunSpec& changed) const {
    if (changed.grid().size() == spec_.grid().size()) return budgets_;
    if (changed.device == DeviceKind::kCpu || SomeRanksShare(budgets_)) return std::nullopt;
    return WithMemoryLimit(std::ranges::min(EqualShares(spec_.pp_size, budgets_)) +
                               PredictBytesOutsideArena(spec_) - PredictBytesOutsideArena(changed),
                           changed.pp_size, {});
  }

  bool Fits(RunSpec changed) const {
    // These two fit where the leanest schedule that they try does, which is much quicker to find out.
    const bool searches_all =
        changed.schedule.is_auto() && changed.stages_per_rank.value_or(1) == 1 && changed.layer_split.empty();
    if (searches_all) changed.recompute = true;
    if (searches_all || changed.schedule.is_default) {
      changed.schedule.is_default = false;
      Use1f1b(changed);
    }
    const std::optional<std::vector<MemoryBudget>> budgets = BudgetsFor(changed);
    if (!budgets) return false;
    const absl::StatusOr<Layout> layout = MakeLayout(changed, ClosestModel({changed.device}), *budgets);
    return layout.ok() && MostExceededBudget(*layout, *budgets) == nullptr;
  }

  const RunSpec& spec_;
  const std::vector<MemoryBudget>& budgets_;
};

}  // namespace

std::span<const MemorySaving> MemorySavings() {
  static constexpr std::array kSavings = {
      MemorySaving{DropLayerSplit},
      MemorySaving{Use1f1b},
      MemorySaving{SplitMicroBatches, MemorySaving::kMicroBatches},
      MemorySaving{UseRecompute},
      MemorySaving{UseLora, MemorySaving::kAnotherRun},
      MemorySaving{DoubleRanks, MemorySaving::kAnotherRun},
      MemorySaving{WidenTensorGroups, MemorySaving::kAnotherRun},
      MemorySaving{ShortenSequence, MemorySaving::kAnotherRun},
  };
  return kSavings;
}

std::string WhatWouldFit(const RunSpec& spec, const std::vector<MemoryBudget>& budgets) {
  const Adviser adviser(spec, budgets);
  std::vector<std::string> ways = adviser.WaysForThisRun();
  if (ways.empty()) ways = adviser.WaysForAnotherRun();
  if (!ways.empty()) return "It would fit with " + absl::StrJoin(ways, ", or with ") + ".";
  return "Even --schedule 1f1b --micro-batch-size 1 --recompute would not fit, nor would LoRA or a shorter "
         "--seq-length: use more GPUs, or larger ones.";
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
  return absl::ResourceExhaustedError(
      absl::StrFormat("not enough memory: stage %d on rank %d needs %s%s, but %s has room for %s. %s",
                      std::ranges::find(stage_rank, fullest) - stage_rank.begin(),
                      spec.grid().PipelineOf(0).RankAt(fullest), FormatBytes(layout.ArenaBytes(fullest)),
                      together, budget->name, FormatBytes(budget->bytes), WhatWouldFit(spec, budgets)));
}

std::vector<MemoryBudget> WithMemoryLimit(std::optional<int64_t> bytes, int pp_size,
                                          std::vector<MemoryBudget> budgets) {
  for (int rank = 0; bytes && rank < pp_size; ++rank)
    budgets.insert(budgets.begin() + rank, {"--memory-limit-gib", {rank}, *bytes});
  return budgets;
}

}  // namespace eagerpipe
