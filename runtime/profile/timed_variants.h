#pragma once

#include <string>
#include <vector>

#include "runtime/profile/flag_changes.h"

namespace eagerpipe {

// What a benchmark measured for one schedule, with overlap on or off.
struct TimedVariant {
  ScheduleChoice schedule;
  std::vector<double> layer_split;
  double step_ms = 0;
  int64_t memory_bytes = 0;  // of the fullest rank
};

// The few of `all` that were clearly faster than `present`, fastest first.
std::vector<FlagChange> FasterVariants(const TimedVariant& present, std::vector<TimedVariant> all);

}  // namespace eagerpipe
