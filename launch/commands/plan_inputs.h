#pragma once

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "launch/flags/plan_options.h"

namespace eagerpipe {

// Collective. Opens the model's config and the data as `train` does. A plan is often made before its data, or
// on another machine, so data that cannot be opened is no error: the flags then speak for it.
absl::StatusOr<PlanInputs> OpenPlanInputs(const Settings& settings, Peers& peers);

}  // namespace eagerpipe
