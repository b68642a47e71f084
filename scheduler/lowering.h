#pragma once

#include "absl/status/statusor.h"
#include "scheduler/plan.h"
#include "scheduler/schedule.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

struct LoweringOptions {
  ReceiveTime receive_time = ReceiveTime::kEarly;
  bool tied_embeddings = false;
  bool merge_weight_grads = false;  // this changes the order of floating-point additions
  bool jobs_communicate = false;
};

// Adds transfers, slots and one global order of communication to a schedule, and proves that the result
// finishes. `costs` list the gradient reductions. Their times decide only that order: wrong ones lose a
// little time, never correctness or memory.
absl::StatusOr<Plan> Lower(const Schedule& schedule, const Costs& costs, const LoweringOptions& options);

}  // namespace eagerpipe
