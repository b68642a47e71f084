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
  Staging staging;
  MachineCosts machine;
  Costs costs;                                 // of its stages
  std::vector<Schedule> schedules;             // like `plans`
  std::vector<Plan> plans;                     // by variant, then evaluation's
  std::vector<std::vector<MemoryUse>> memory;  // by pipeline rank, then variant
  bool split_yields_to_memory = false;         // the fastest split would not fit

  int64_t ArenaBytes(int rank) const;
  Timeline Predict(int variant) const;
};

// Without a `layer_split` it takes the fastest split that fits `rooms`, or the fastest of all if none does.
absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const MachineCosts& machine,
                                  const std::vector<MemoryRoom>& rooms);

// The same from a data sheet, over a slow network: too high a guess of latency costs almost nothing.
absl::StatusOr<Layout> MakeLayout(const RunSpec& spec, const DeviceModel& device,
                                  const std::vector<MemoryRoom>& rooms);

// A named or given schedule, checked against the run's sizes.
absl::StatusOr<Schedule> ScheduleOf(const RunSpec& spec, const Variant& variant);

// With everything decided: a schedule for each variant, all placed as in `staging`.
absl::StatusOr<Layout> LayoutOf(const RunSpec& spec, const MachineCosts& machine, const Staging& staging,
                                std::vector<Schedule> schedules);

// Sets `layout.memory`.
void CountMemory(const RunSpec& spec, Layout& layout);

int64_t BytesNeeded(const Layout& layout, const MemoryRoom& room);

// Null if the layout fits.
const MemoryRoom* MostOverfullRoom(const Layout& layout, const std::vector<MemoryRoom>& rooms);

// What each rank may take if those in one room take alike.
std::vector<int64_t> EqualShares(int ranks, const std::vector<MemoryRoom>& rooms);

// If `layout` does not fit, says which stage, its need, the room, and flags that would fit.
absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const std::vector<MemoryRoom>& rooms);

// "1.25 GiB", or MiB below a tenth of that.
std::string FormatBytes(int64_t bytes);

}  // namespace eagerpipe
