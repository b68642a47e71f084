#include "launch/flags/plan_options.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launch/flags/flag_table.h"
#include "launch/flags/resolve.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/planner/memory_advice.h"
#include "runtime/planner/slice_search.h"

namespace eagerpipe {
namespace {

absl::StatusOr<UniformCosts> ParseCosts(const std::string& text) {
  constexpr double kLongest = 1e12;
  const std::vector<std::string> parts = absl::StrSplit(text, ',');
  std::array<double, 4> times = {};
  bool is_valid = parts.size() == times.size();
  for (size_t i = 0; is_valid && i < times.size(); ++i)
    is_valid = absl::SimpleAtod(parts[i], &times[i]) && times[i] >= 0 && times[i] <= kLongest;
  if (!is_valid) {
    return Invalid("--costs '%s': expected four times from 0 to %g, F,I,W,LATENCY, as in 1,1,1,0.5", text,
                   kLongest);
  }
  return UniformCosts{{times[0], times[1], times[2]}, times[3]};
}

absl::StatusOr<RunSpec> SpecToPlan(const Settings& settings, const PlanInputs& inputs) {
  EP_ASSIGN_OR_RETURN(RunSpec spec,
                      ResolveRunSpec(kPlan, settings, inputs.model, *settings.ranks, PlannedDevice(settings),
                                     /*over_sockets=*/settings.share_gpu && *settings.ranks > 1));
  if (spec.fp8 && spec.device == DeviceKind::kCuda && FindGpuModel(settings.gpu)->compute_capability < 89)
    return Invalid("the %s has no FP8; use --precision bf16", settings.gpu);
  spec.separate_documents = inputs.separate_documents;
  spec.evaluates = inputs.evaluates;
  return spec;
}

absl::StatusOr<Prediction> PredictWithoutModel(const Settings& settings) {
  if (settings.memory_limit_gib)
    return Invalid("--memory-limit-gib needs a --model, since --costs gives no sizes");
  RunSpec spec{.stages_per_rank = settings.stages_per_rank};
  EP_ASSIGN_OR_RETURN(const std::vector<ScheduleChoice> choices, ResolveSchedules(kPlan, settings));
  spec.schedule = choices[0];
  EP_ASSIGN_OR_RETURN(spec.micro_batches, ResolveMicroBatches(settings, spec.schedule));
  EP_ASSIGN_OR_RETURN(const Grid grid, ResolveGrid(settings, *settings.ranks));
  spec.pp_size = grid.pp_size;
  spec.slices = SlicesOf(settings, spec.schedule);
  EP_ASSIGN_OR_RETURN(const UniformCosts costs, ParseCosts(*settings.costs));
  return PredictSchedule(spec, costs);
}

// A size of 1 goes without saying.
Settings WithGridSizes(Settings settings, const Grid& grid) {
  if (grid.dp_size > 1) settings.data_parallel_size = grid.dp_size;
  if (grid.tp_size > 1) settings.tensor_parallel_size = grid.tp_size;
  return settings;
}

std::string FlagWords(const Flag& flag, const FlagValue& value) {
  const std::string text = ToString(value);
  if (flag.IsSwitch() && text == "true") return absl::StrCat("--", flag.name);
  return absl::StrCat("--", flag.name, flag.IsSwitch() || text.starts_with('-') ? "=" : " ",
                      ShellQuoted(text));
}

}  // namespace

TargetMachine TargetMachineOf(const Settings& settings) {
  return {.device = settings.device == "cpu" ? ClosestModel(DeviceInfo()) : *FindGpuModel(settings.gpu),
          .gpus_per_host = settings.gpus_per_host,
          .memory_limit_bytes = MemoryLimitBytes(settings),
          .costs_file = settings.costs_from};
}

absl::StatusOr<Prediction> Predict(const Settings& settings, const std::optional<PlanInputs>& inputs,
                                   bool explain_misfit) {
  if (!inputs) return PredictWithoutModel(settings);
  EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecToPlan(settings, *inputs));
  EP_ASSIGN_OR_RETURN(Prediction prediction, PredictRun(spec, TargetMachineOf(settings), explain_misfit));
  if (!settings.costs) return prediction;
  EP_ASSIGN_OR_RETURN(const UniformCosts costs, ParseCosts(*settings.costs));
  return WithUniformCosts(std::move(prediction), costs);
}

std::vector<RankedGrid> RankGrids(const Settings& settings, const PlanInputs& inputs) {
  return RankGrids(*settings.ranks, inputs.model.blocks(), TargetMachineOf(settings),
                   [&](const Grid& grid) { return SpecToPlan(WithGridSizes(settings, grid), inputs); });
}

absl::Status NoGridFits(const Settings& settings, const PlanInputs& inputs, const RankedGrid& smallest) {
  EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecToPlan(WithGridSizes(settings, smallest.spec.grid()), inputs));
  const std::vector<MemoryBudget> budgets = BudgetsOn(TargetMachineOf(settings), spec);
  return absl::ResourceExhaustedError(
      absl::StrFormat("not enough memory: on the grid that needs least (%d data x %d pipeline x %d "
                      "tensor%s), a rank needs %s, "
                      "but %s has room for %s. %s",
                      spec.dp_size, spec.pp_size, spec.tp_size,
                      smallest.savings.empty() ? "" : ", with " + absl::StrJoin(smallest.savings, " "),
                      FormatBytes(smallest.memory_bytes), budgets[0].name, FormatBytes(budgets[0].bytes),
                      WhatWouldFit(spec, budgets)));
}

Settings WithRankedGrid(Settings settings, const RankedGrid& ranked) {
  settings.schedule = ranked.spec.schedule.name;
  settings.recompute = ranked.spec.recompute;
  settings.keep_attention = ranked.spec.keep_attention;
  // Otherwise `auto` would choose again.
  if (ranked.spec.slices > 1 || (ranked.spec.schedule.is_auto() && MostUsefulSlices(ranked.spec) > 1))
    settings.sequence_slices = ranked.spec.slices;
  return WithGridSizes(std::move(settings), ranked.spec.grid());
}

std::string TrainCommandLine(const Settings& settings) {
  std::string line =
      absl::StrCat("mpirun -np ", *settings.ranks, " ", ShellQuoted(program_invocation_name), " train");
  const Settings defaults;
  for (const Flag* flag : FlagsOf(kTrain)) {
    // A default counts where it was typed, since a checkpoint's value would otherwise take its place.
    const std::optional<FlagValue> value = flag->Get(settings);
    if (value && (value != flag->Get(defaults) || settings.given.contains(flag->name)))
      absl::StrAppend(&line, " ", FlagWords(*flag, *value));
  }
  return settings.data_path || settings.mock_data ? line : line + " --mock-data";
}

}  // namespace eagerpipe
