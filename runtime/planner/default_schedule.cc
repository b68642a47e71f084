#include "runtime/planner/default_schedule.h"

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<Layout> ChooseScheduleAndLayOut(RunSpec& spec, const MachineCosts& machine,
                                               const std::vector<MemoryBudget>& budgets) {
  ScheduleChoice& choice = spec.schedule;
  if (!choice.is_default || spec.pp_size == 1) return MakeLayout(spec, machine, budgets);

  choice.name = ScheduleChoice().name;
  choice.reason = "It is the default, and memory does not limit it.";
  EP_ASSIGN_OR_RETURN(Layout eager, MakeLayout(spec, machine, budgets));
  const bool eager_fits = MostExceededBudget(eager, budgets) == nullptr;
  if (eager_fits && !eager.split_yields_to_memory) return eager;

  choice.name = "1f1b";
  choice.reason = "The default, eager1f1b, does not fit in memory.";
  EP_ASSIGN_OR_RETURN(Layout lean, MakeLayout(spec, machine, budgets));
  if (!eager_fits) return lean;

  // Links are often slower than predicted, which Eager1F1B hides, so it keeps the close cases.
  constexpr double kLeastGain = 0.01;
  const double gain = eager.Predict(0).step / lean.Predict(0).step - 1;
  if (gain >= kLeastGain && MostExceededBudget(lean, budgets) == nullptr) {
    choice.reason = absl::StrFormat(
        "Memory would skew the split of the default, eager1f1b, for a predicted step %.0f%% longer.",
        100 * gain);
    return lean;
  }
  choice.name = ScheduleChoice().name;
  choice.reason = "It is the default. Memory skews its split, but 1f1b is predicted to gain less than 1%.";
  return eager;
}

}  // namespace eagerpipe
