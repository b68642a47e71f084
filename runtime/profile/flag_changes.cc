#include "runtime/profile/flag_changes.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_join.h"
#include "runtime/layer_split.h"
#include "runtime/profile/fitted_machine.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

constexpr double kLeastGain = 0.02;  // below this, a prediction is within the noise of its costs

class ChangeSearch {
 public:
  ChangeSearch(const ProfiledRun& run, const MeasuredCosts& measured)
      : run_(run), fitted_(FitMachine(run, measured)), measured_(measured), present_(run.spec) {
    Variant variant = run.spec.variants[run.variant];
    variant.given = run.layout.schedules[run.variant];
    present_.variants = {variant};
    present_.evaluates = false;
    present_.layer_split = SplitOfCuts(run.layout.staging.cuts);
    // Changes are compared with the run at the same fitted costs, so that the fit's errors cancel.
    Layout refitted = run.layout;
    refitted.costs = StagingCosts(run.spec, fitted_.machine).Of(refitted.staging);
    measured_.simulated_ms = fitted_.StepOf(refitted, run.variant);
  }

  std::vector<FlagChange> Run(const OtherSchedules& others) && {
    const Variant& variant = present_.variants[0];
    if (present_.ranks > 1) {
      Offer(WithEvenSplit(present_));
      if (!variant.overlap) Offer(Changed([](RunSpec& spec) { spec.variants[0].overlap = true; }));
      for (const Variant& other : others.named) TrySchedule(other);
    }
    if (present_.recompute) Offer(Changed([](RunSpec& spec) { spec.recompute = false; }));
    constexpr size_t kMostChanges = 4;
    std::ranges::stable_sort(changes_, std::greater(), &FlagChange::gain);
    changes_.resize(std::min(changes_.size(), kMostChanges));
    if (others.doubled) {
      Offer(Changed([&](RunSpec& spec) {
        spec.micro_batches *= 2;
        spec.variants = {*others.doubled};
      }));
    }
    return std::move(changes_);
  }

 private:
  RunSpec Changed(const std::function<void(RunSpec&)>& change) const {
    RunSpec spec = present_;
    change(spec);
    return spec;
  }

  RunSpec WithEvenSplit(RunSpec spec) const {
    spec.layer_split = SplitOfCuts(fitted_.EvenCuts(spec, spec.variants[0].given->stage_rank));
    return spec;
  }

  // With overlap. It keeps the split unless another gains enough to be worth naming.
  void TrySchedule(const Variant& other) {
    const RunSpec named = Changed([&](RunSpec& spec) {
      spec.variants = {other};
      spec.stages_per_rank.reset();
    });
    const std::optional<FlagChange> plain = Predict(named), evened = Predict(WithEvenSplit(named));
    Offer(plain && (!evened || evened->gain < plain->gain + kLeastGain) ? plain : evened);
  }

  void Offer(const RunSpec& spec) { Offer(Predict(spec)); }
  void Offer(const std::optional<FlagChange>& change) {
    if (change && change->gain >= kLeastGain) changes_.push_back(*change);
  }

  std::optional<FlagChange> Predict(const RunSpec& spec) const {
    const absl::StatusOr<Layout> layout = MakeLayout(spec, fitted_.machine, run_.rooms);
    if (!layout.ok() || MostOverfullRoom(*layout, run_.rooms) != nullptr) return std::nullopt;
    FlagChange change{.flags = FlagsFor(spec), .step_ms = measured_.Corrected(fitted_.StepOf(*layout))};
    if (change.flags.empty()) return std::nullopt;
    change.gain = measured_.step_ms / change.step_ms * spec.micro_batches / present_.micro_batches - 1;
    if (spec.micro_batches != present_.micro_batches) change.caveat = "doubles the batch";
    for (int rank = 0; rank < spec.ranks; ++rank)
      change.memory_bytes = std::max(change.memory_bytes, layout->ArenaBytes(rank));
    return change;
  }

  std::string FlagsFor(const RunSpec& spec) const {
    const Variant &variant = spec.variants[0], &before = run_.spec.variants[run_.variant];
    std::vector<std::string> flags;
    const bool is_rescheduled = variant.schedule != before.schedule;
    if (is_rescheduled) flags.push_back("--schedule " + variant.schedule);
    if (const auto each = std::ssize(spec.layer_split) / spec.ranks;
        run_.spec.stages_per_rank.value_or(each) != each)
      flags.push_back(absl::StrCat("--stages-per-rank ", each));
    if (variant.overlap != before.overlap) flags.emplace_back("--send-recv-overlap true");
    if (spec.layer_split != present_.layer_split || (is_rescheduled && before.is_auto()))
      flags.push_back("--layer-split " + absl::StrJoin(spec.layer_split, ","));
    if (spec.recompute != present_.recompute) flags.emplace_back("--recompute false");
    if (spec.micro_batches != present_.micro_batches) {
      flags.push_back(absl::StrCat("--micro-batches ", spec.micro_batches, " --global-batch-size ",
                                   spec.samples_per_step()));
    }
    return absl::StrJoin(flags, " ");
  }

  const ProfiledRun& run_;
  FittedMachine fitted_;
  MeasuredCosts measured_;
  RunSpec present_;  // the variant alone, with its job order and split spelt out
  std::vector<FlagChange> changes_;
};

}  // namespace

std::optional<OtherSchedules> BuildOtherSchedules(const ProfiledRun& run) {
  constexpr int64_t kMostStageMicroBatches = 1 << 15, kMostPartitionWork = 1 << 23;
  const int64_t stages = run.plan().stages(), layers = run.spec.model.layers();
  if (stages * run.spec.micro_batches > kMostStageMicroBatches ||
      stages * layers * layers > kMostPartitionWork)
    return std::nullopt;
  const auto build = [](const RunSpec& spec, Variant variant) -> std::optional<Variant> {
    absl::StatusOr<Schedule> schedule = ScheduleOf(spec, variant);
    if (!schedule.ok() || !CheckCoverage(*schedule).ok()) return std::nullopt;
    variant.given = *std::move(schedule);
    return variant;
  };
  const Variant& present = run.spec.variants[run.variant];
  RunSpec spec = run.spec;
  OtherSchedules others;
  spec.micro_batches *= 2;
  if (!present.given && !present.is_auto()) others.doubled = build(spec, present);
  spec.micro_batches /= 2;
  spec.stages_per_rank.reset();
  for (const std::string& name : ScheduleNames()) {
    if (name == present.schedule || spec.ranks == 1) continue;
    if (std::optional<Variant> variant = build(spec, {.schedule = name}))
      others.named.push_back(*std::move(variant));
  }
  return others;
}

std::vector<FlagChange> PromisingChanges(const ProfiledRun& run, const MeasuredCosts& measured,
                                         const OtherSchedules& others) {
  return ChangeSearch(run, measured).Run(others);
}

}  // namespace eagerpipe
