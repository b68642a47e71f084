#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/schedule.h"

namespace eagerpipe {

// A pure function: every rank calls it and must get the same answer.
using ScheduleBuilder = std::function<Schedule(const ScheduleSize&)>;

// Adds a schedule under a name that ignores case. Call it before any other thread uses the registry.
absl::Status RegisterSchedule(const std::string& name, ScheduleBuilder builder);

// Lower-case names, built-in schedules first.
std::vector<std::string> ScheduleNames();

absl::StatusOr<Schedule> BuildSchedule(const std::string& name, const ScheduleSize& size);

}  // namespace eagerpipe
