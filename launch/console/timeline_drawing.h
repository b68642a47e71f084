#pragma once

#include <string>

#include "scheduler/plan.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// A row of characters for each rank: the kind of job that runs in each slice of time, in capitals on even
// micro-batches so that neighbours differ, and a dot where it is idle.
std::string TimelineText(const Plan& plan, const Timeline& timeline);

std::string TimelineSvg(const Plan& plan, const Timeline& timeline);

}  // namespace eagerpipe
