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
  RunSpec spec;                      // with the grid, its schedule, and the memory savings that it needs
  std::vector<std::string> savings;  // their flags
  double step_ms = 0, tokens_per_s = 0, bubble = 0;
  int64_t memory_bytes = 0;  // of the fullest arena
  std::optional<int64_t> room_bytes;
  bool fits = false;
  double ideal_tokens_per_s = 0;        // with no bubble and no recompute
  bool lacks_room_for_weights = false;  // and the optimizer's state, whatever the split

  double tokens_per_s_per_rank() const { return tokens_per_s / spec.grid().size(); }
};

// `prediction` has a model.
RankedGrid Summarize(const Prediction& prediction);

// So many grids are worth showing, and are sure to have their fastest named schedule.
inline constexpr int kLeadingGrids = 5;

// Every grid of `ranks` whose tensor-parallel groups stay inside a host and whose stages all get one of
// `blocks`, unless `spec_for` refuses it, and again with sequence slices where those may come first. Those
// that fit come first, fastest first.
std::vector<RankedGrid> RankGrids(int ranks, int blocks, const TargetMachine& machine,
                                  const std::function<absl::StatusOr<RunSpec>(const Grid&)>& spec_for);

}  // namespace eagerpipe
