#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/parameter_table.h"
#include "runtime/device_model.h"
#include "runtime/rank_state.h"
#include "runtime/run_spec.h"

namespace eagerpipe {

// Memory that some ranks draw on together: a GPU, a host, or one rank's --memory-limit-gib.
struct MemoryRoom {
  std::string name;
  std::vector<int> ranks;
  int64_t bytes = 0;
};

// How a run is cut and scheduled. It is a pure function of its inputs, so all ranks work out the same one.
struct Layout {
  std::vector<ParameterSpec> table;
  Cuts cuts;
  std::vector<StageCost> stage_costs;          // predicted milliseconds
  std::vector<Plan> plans;                     // by variant, then evaluation's
  std::vector<std::vector<MemoryUse>> memory;  // by rank, then variant

  int64_t ArenaBytes(int rank) const;
};

// Without a `layer_split` it takes the fastest split that fits `rooms`, or the fastest of all if none does.
absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryRoom>& rooms);

// If `layout` does not fit, says which stage, its need, the room, and flags that would fit.
absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const DeviceModel& device,
                       const std::vector<MemoryRoom>& rooms);

// "1.25 GiB", or MiB below a tenth of that.
std::string FormatBytes(int64_t bytes);

}  // namespace eagerpipe
