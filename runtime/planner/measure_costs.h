#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "runtime/engine/communicators.h"
#include "runtime/planner/timing_samples.h"

namespace eagerpipe {

// Collective. Times the layers of `samples`, of which there is at least one, the optimizer and the connected
// `communicators`, frees all that it allocated, and gives every rank the same costs. All ranks work at once,
// as they do in a step. `sharers` is how many use rank 0's GPU.
absl::StatusOr<MachineCosts> MeasureCosts(const RunSpec& spec, const std::vector<TimingSample>& samples,
                                          int sharers, const KernelChoices& kernels,
                                          Communicators& communicators, Peers& peers, Device& device);

}  // namespace eagerpipe
