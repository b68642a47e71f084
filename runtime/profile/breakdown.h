#pragma once

#include <vector>

#include "runtime/profile/activity.h"

namespace eagerpipe {

// One rank's step, from device events. Compute, exposed communication and idle time add up to the step.
struct StepTiming {
  double step_ms = 0;
  double compute_ms = 0;       // jobs and the optimizer
  double exposed_comm_ms = 0;  // a transfer ran, and no compute
  double hidden_comm_ms = 0;   // a transfer ran beside compute
  double idle_ms = 0;
};

StepTiming BreakDown(const Activity& activity);

// The step of median length, so that its parts still add up. `steps` is not empty.
StepTiming MedianStep(std::vector<StepTiming> steps);

}  // namespace eagerpipe
