#include "runtime/profile/flag_changes.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_join.h"
#include "runtime/planner/layer_split.h"
#include "runtime/profile/fitted_machine.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

class ChangeSearch {
 public:
  ChangeSearch(const ProfiledRun& run, const MeasuredCosts& measured, const OtherSchedules& others)
      : run_(run),
        others_(others),
        fitted_(FitMachine(run, measured)),
        measured_(measured),
        present_(run.spec) {
    present_.schedule = run.schedule();
    present_.schedule.given = run.layout.schedules[run.plan_index];
    present_.more_schedules.clear();
    present_.evaluates = false;
    present_.layer_split = SplitOfCuts(run.layout.staging.cuts);
    // Changes are compared with the run at the same fitted costs, so that the fit's errors cancel.
    Layout refitted = run.layout;
    refitted.costs = StagingCosts(run.spec, fitted_.machine).Of(refitted.staging);
    measured_.simulated_ms = fitted_.StepOf(refitted, run.plan_index);
  }

  std::vector<FlagChange> Run() && {
    if (present_.pp_size > 1) {
      Offer(WithEvenSplit(present_));
      if (!present_.schedule.overlap) Offer(Changed([](RunSpec& spec) { spec.schedule.overlap = true; }));
      for (const ScheduleChoice& other : others_.named) TrySchedule(other);
    }
    for (const Recompute mode : kRecomputes) {
      if (mode < present_.recompute_mode()) Offer(Changed([=](RunSpec& spec) { spec.SetRecompute(mode); }));
    }
    constexpr size_t kMostChanges = 4;
    std::ranges::stable_sort(changes_, std::greater(), &FlagChange::gain);
    changes_.resize(std::min(changes_.size(), kMostChanges));
    if (others_.doubled) {
      Offer(Changed([&](RunSpec& spec) {
        spec.micro_batches *= 2;
        spec.schedule = *others_.doubled;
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
    spec.layer_split = SplitOfCuts(fitted_.EvenCuts(spec, spec.schedule.given->stage_rank));
    return spec;
  }

  // Tries `other` with overlap on. It keeps the run's split, unless an even one gains `kLeastAdvisedGain`
  // more.
  void TrySchedule(const ScheduleChoice& other) {
    const RunSpec named = Changed([&](RunSpec& spec) {
      spec.schedule = other;
      spec.stages_per_rank.reset();
    });
    const std::optional<FlagChange> plain = Predict(named), evened = Predict(WithEvenSplit(named));
    Offer(plain && (!evened || evened->gain < plain->gain + kLeastAdvisedGain) ? plain : evened);
  }

  void Offer(const RunSpec& spec) { Offer(Predict(spec)); }
  void Offer(const std::optional<FlagChange>& change) {
    if (change && change->gain >= kLeastAdvisedGain) changes_.push_back(*change);
  }

  std::optional<FlagChange> Predict(const RunSpec& spec) const {
    if (const std::string label = LabelOf(spec.schedule);
        label != LabelOf(present_.schedule) && others_.timed.contains(label))
      return std::nullopt;
    const absl::StatusOr<Layout> layout = MakeLayout(spec, fitted_.machine, run_.budgets);
    if (!layout.ok() || MostExceededBudget(*layout, run_.budgets) != nullptr) return std::nullopt;
    FlagChange change{.flags = FlagsFor(spec), .step_ms = measured_.Corrected(fitted_.StepOf(*layout))};
    if (change.flags.empty()) return std::nullopt;
    change.gain = measured_.step_ms / change.step_ms * spec.micro_batches / present_.micro_batches - 1;
    if (spec.micro_batches != present_.micro_batches) change.caveat = "doubles the batch";
    change.memory_bytes = layout->FullestArenaBytes();
    return change;
  }

  std::string FlagsFor(const RunSpec& spec) const {
    const ScheduleChoice &choice = spec.schedule, &before = run_.schedule();
    std::vector<std::string> flags;
    const bool is_rescheduled = choice.name != before.name;
    if (is_rescheduled) flags.push_back("--schedule " + choice.name);
    if (const auto each = std::ssize(spec.layer_split) / spec.pp_size;
        run_.spec.stages_per_rank.value_or(each) != each)
      flags.push_back(absl::StrCat("--stages-per-rank ", each));
    if (choice.overlap != before.overlap) flags.emplace_back("--send-recv-overlap true");
    if (spec.layer_split != present_.layer_split || (is_rescheduled && before.is_auto()))
      flags.push_back("--layer-split " + absl::StrJoin(spec.layer_split, ","));
    if (spec.recompute != present_.recompute) flags.emplace_back("--recompute false");
    if (spec.keep_attention != present_.keep_attention)
      flags.emplace_back(spec.keep_attention ? "--keep-attention" : "--keep-attention false");
    if (is_rescheduled && before.is_auto() && spec.slices > 1)
      flags.push_back(absl::StrCat("--sequence-slices ", spec.slices));
    if (spec.micro_batches != present_.micro_batches) {
      flags.push_back(absl::StrCat("--micro-batches ", spec.micro_batches, " --global-batch-size ",
                                   spec.samples_per_step()));
    }
    // Under other flags, memory might no longer make this schedule the default.
    if (!flags.empty() && !is_rescheduled && before.is_default && before.name != ScheduleChoice().name)
      flags.push_back("--schedule " + before.name);
    return absl::StrJoin(flags, " ");
  }

  const ProfiledRun& run_;
  const OtherSchedules& others_;
  FittedMachine fitted_;
  MeasuredCosts measured_;
  RunSpec present_;  // the profiled schedule alone, with its job order and split spelt out
  std::vector<FlagChange> changes_;
};

}  // namespace

std::optional<OtherSchedules> BuildOtherSchedules(const ProfiledRun& run) {
  constexpr int64_t kMostStageMicroBatches = 1 << 15, kMostPartitionWork = 1 << 23;
  const int64_t stages = run.plan().stages(), layers = run.spec.model.layers();
  if (stages * run.spec.units() > kMostStageMicroBatches || stages * layers * layers > kMostPartitionWork)
    return std::nullopt;
  const auto build = [](const RunSpec& spec, ScheduleChoice choice) -> std::optional<ScheduleChoice> {
    absl::StatusOr<Schedule> schedule = ScheduleOf(spec, choice);
    if (!schedule.ok() || !CheckCoverage(*schedule).ok()) return std::nullopt;
    choice.given = *std::move(schedule);
    return choice;
  };
  const ScheduleChoice& present = run.schedule();
  RunSpec spec = run.spec;
  OtherSchedules others;
  spec.micro_batches *= 2;
  if (!present.given && !present.is_auto()) others.doubled = build(spec, present);
  spec.micro_batches /= 2;
  spec.stages_per_rank.reset();
  for (const std::string& name : ScheduleNames()) {
    if (name == present.name || spec.pp_size == 1) continue;
    if (std::optional<ScheduleChoice> choice = build(spec, {.name = name}))
      others.named.push_back(*std::move(choice));
  }
  return others;
}

std::vector<FlagChange> PromisingChanges(const ProfiledRun& run, const MeasuredCosts& measured,
                                         const OtherSchedules& others) {
  return ChangeSearch(run, measured, others).Run();
}

}  // namespace eagerpipe
