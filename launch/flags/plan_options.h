#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/planner/grid_ranking.h"
#include "runtime/planner/prediction.h"

// Puts `plan`'s flags to the planner.
namespace eagerpipe {

// See `PredictRun` for `explain_misfit`.
absl::StatusOr<Prediction> Predict(const Settings& settings, bool explain_misfit);

// The grids of --ranks, best first.
std::vector<RankedGrid> RankGrids(const Settings& settings, const ModelConfig& model);

// `settings`, with the grid and the memory savings of `ranked`.
Settings WithRankedGrid(Settings settings, const RankedGrid& ranked);

}  // namespace eagerpipe
