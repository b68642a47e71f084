#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/profile/measured_costs.h"

namespace eagerpipe {

inline constexpr double kLeastAdvisedGain = 0.02;  // less is within the noise

// Flags to add to the run's, and what they give.
struct FlagChange {
  std::string flags;
  std::string caveat;  // empty if the run would train just as before
  double step_ms = 0;
  double gain = 0;           // in tokens a second; 0.1 is 10% more
  int64_t memory_bytes = 0;  // of the fullest rank
  bool is_measured = false;  // by a benchmark, and not predicted
};

// The schedules to try, each with its job order. A schedule's builder may be a user's code, so they are built
// on the thread that trains.
struct OtherSchedules {
  std::vector<ScheduleChoice> named;
  std::optional<ScheduleChoice> doubled;  // the run's own, for twice the micro-batches
  std::set<std::string> timed;  // the labels of those that a benchmark measures, which are not predicted
};

// Nothing, if the run is so large that trying them would take long.
std::optional<OtherSchedules> BuildOtherSchedules(const ProfiledRun& run);

// Tries those, other splits, overlap and recompute at the measured costs. Gives the best few that fit in
// memory and gain something, best first, and then the larger batch.
std::vector<FlagChange> PromisingChanges(const ProfiledRun& run, const MeasuredCosts& measured,
                                         const OtherSchedules& others);

}  // namespace eagerpipe
