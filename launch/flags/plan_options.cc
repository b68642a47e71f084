#include "launch/flags/plan_options.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launch/flags/resolve.h"
#include "runtime/base/status.h"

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

TargetMachine TargetMachineOf(const Settings& settings) {
  return {.device = settings.device == "cpu" ? ClosestModel(DeviceInfo()) : *FindGpuModel(settings.gpu),
          .gpus_per_host = settings.gpus_per_host,
          .memory_limit_bytes = MemoryLimitBytes(settings),
          .costs_file = settings.costs_from};
}

absl::StatusOr<RunSpec> SpecToPlan(const Settings& settings, const ModelConfig& model) {
  return ResolveRunSpec(kPlan, settings, model, *settings.ranks,
                        settings.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda,
                        /*over_sockets=*/settings.share_gpu && *settings.ranks > 1);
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
  EP_ASSIGN_OR_RETURN(const UniformCosts costs, ParseCosts(*settings.costs));
  return PredictSchedule(spec, costs);
}

Settings WithGridSizes(Settings settings, const Grid& grid) {
  settings.data_parallel_size = grid.dp_size;
  settings.tensor_parallel_size = grid.tp_size;
  return settings;
}

}  // namespace

absl::StatusOr<Prediction> Predict(const Settings& settings, bool explain_misfit) {
  if (!settings.ranks) return Invalid("plan needs --ranks, the number of ranks to plan for");
  if (settings.costs && settings.costs_from) return Invalid("give --costs or --costs-from, not both");
  if (settings.costs && !settings.model) return PredictWithoutModel(settings);
  EP_ASSIGN_OR_RETURN(const ModelSource model, ResolveModel(settings));
  EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecToPlan(settings, model.config));
  EP_ASSIGN_OR_RETURN(Prediction prediction, PredictRun(spec, TargetMachineOf(settings), explain_misfit));
  if (!settings.costs) return prediction;
  EP_ASSIGN_OR_RETURN(const UniformCosts costs, ParseCosts(*settings.costs));
  return WithUniformCosts(std::move(prediction), costs);
}

std::vector<RankedGrid> RankGrids(const Settings& settings, const ModelConfig& model) {
  return RankGrids(*settings.ranks, model.blocks(), TargetMachineOf(settings),
                   [&](const Grid& grid) { return SpecToPlan(WithGridSizes(settings, grid), model); });
}

Settings WithRankedGrid(Settings settings, const RankedGrid& ranked) {
  const RunSpec& spec = ranked.spec;
  if (spec.schedule.name != settings.schedule.value_or(ScheduleChoice().name))
    settings.schedule = spec.schedule.name;
  settings.recompute = spec.recompute;
  return WithGridSizes(std::move(settings), spec.grid());
}

}  // namespace eagerpipe
