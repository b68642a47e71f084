#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "launch/settings.h"
#include "models/config.h"
#include "runtime/grid.h"

namespace eagerpipe {

// What `plan` predicts for one way to arrange the ranks.
struct RankedGrid {
  Settings settings;  // with the grid, and whatever else it needs to fit
  Grid grid;
  int micro_batches = 0;
  int64_t samples = 0;  // in a step
  double step_ms = 0, tokens_per_s = 0;
  int64_t memory_bytes = 0;  // of the fullest arena
  bool fits = false;
};

// Every grid of --ranks whose tensor groups stay inside a host and whose stages all get a block. Those that
// fit come first, fastest first.
std::vector<RankedGrid> RankGrids(const Settings& settings, const ModelConfig& model);

// The flags that `ranked` adds to `settings`.
std::string AddedFlags(const RankedGrid& ranked, const Settings& settings);

std::string GridTable(const std::vector<RankedGrid>& grids, const Settings& settings);
nlohmann::ordered_json GridsJson(const std::vector<RankedGrid>& grids, const Settings& settings);

}  // namespace eagerpipe
