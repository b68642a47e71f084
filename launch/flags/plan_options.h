#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/data/dataset.h"
#include "runtime/planner/grid_ranking.h"
#include "runtime/planner/prediction.h"

// Puts `plan`'s flags to the planner.
namespace eagerpipe {

// What `train` would learn from the model's files and the data.
struct PlanInputs {
  ModelConfig model;  // with the rows that the data's tokenizer adds
  bool is_pretrained = false;
  bool separate_documents = false, evaluates = false;
  std::optional<Dataset> dataset;  // unless the flags name none, or it cannot be opened
  std::string data_error;          // why not
};

inline DeviceKind PlannedDevice(const Settings& settings) {
  return settings.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
}

TargetMachine TargetMachineOf(const Settings& settings);

// `inputs` may be absent under --costs. See `PredictRun` for `explain_misfit`.
absl::StatusOr<Prediction> Predict(const Settings& settings, const std::optional<PlanInputs>& inputs,
                                   bool explain_misfit);

// The grids of --ranks, best first.
std::vector<RankedGrid> RankGrids(const Settings& settings, const PlanInputs& inputs);

// The error for a model that fits no grid, of which `smallest` comes closest, with what would fit.
absl::Status NoGridFits(const Settings& settings, const PlanInputs& inputs, const RankedGrid& smallest);

// `settings`, with the grid, the schedule and the memory savings of `ranked`.
Settings WithRankedGrid(Settings settings, const RankedGrid& ranked);

// The shell's line that trains with `settings` on --ranks ranks. It spells out the flags of a flag file.
std::string TrainCommandLine(const Settings& settings);

}  // namespace eagerpipe
