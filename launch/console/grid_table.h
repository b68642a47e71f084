#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "runtime/planner/grid_ranking.h"

namespace eagerpipe {

// The few grids that follow the first and fit; empty if there are none. Without `has_one_batch`, their steps
// take different numbers of samples.
std::string RunnersUpTable(const std::vector<RankedGrid>& grids, bool has_one_batch);

nlohmann::ordered_json GridsJson(const std::vector<RankedGrid>& grids);

}  // namespace eagerpipe
