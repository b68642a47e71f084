#pragma once

#include <vector>

#include "scheduler/plan.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// Where one `Job::unit`'s jobs on one stage stand in their rank's list. A B job is both I and W.
struct JobPositions {
  int forward = kNone, input_grad = kNone, weight_grad = kNone;
};

// One unit crossing the cut after `stage`. Its transfers are kNone if both stages share a rank.
struct Handover {
  int stage = 0, unit = 0;
  int activation = kNone, gradient = kNone;
};

// Sizes every pool from the live ranges in `timeline`, gives jobs and transfers their slots, and adds the
// waits that make reusing a slot safe at any timing. `positions` is indexed by stage, then unit.
void AssignSlots(Plan& plan, const std::vector<std::vector<JobPositions>>& positions,
                 const std::vector<Handover>& handovers, const Timeline& timeline);

}  // namespace eagerpipe
