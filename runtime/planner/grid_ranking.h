#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/engine/run_spec.h"
#include "runtime/planner/prediction.h"

namespace eagerpipe {

// The prediction for one way to arrange the ranks.
struct RankedGrid {
  RunSpec spec;                      // with the grid, and the memory savings that it needs
  std::vector<std::string> savings;  // their flags
  double step_ms = 0, tokens_per_s = 0;
  int64_t memory_bytes = 0;  // of the fullest arena
  bool fits = false;
};

// Every grid of `ranks` whose tensor-parallel groups stay inside a host and whose stages all get one of
// `blocks`, unless `spec_for` refuses it. Those that fit come first, fastest first.
std::vector<RankedGrid> RankGrids(int ranks, int blocks, const TargetMachine& machine,
                                  const std::function<absl::StatusOr<RunSpec>(const Grid&)>& spec_for);

}  // namespace eagerpipe
