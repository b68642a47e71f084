#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/profile/measured_costs.h"

namespace eagerpipe {

// Flags to add to the run's, and what the simulator predicts for them.
struct FlagChange {
  std::string flags;
  std::string caveat;  // empty if the run would train just as before
  double step_ms = 0;
  double gain = 0;           // in tokens a second; 0.1 is 10% more
  int64_t memory_bytes = 0;  // of the fullest rank
};

// Tries other schedules, splits, overlap and recompute, and a larger batch, at the measured costs. Gives the
// best few that fit in memory and gain something, best first; or nothing, if the run is too large to try
// them.
std::optional<std::vector<FlagChange>> PromisingChanges(const ProfiledRun& run,
                                                        const MeasuredCosts& measured);

}  // namespace eagerpipe
