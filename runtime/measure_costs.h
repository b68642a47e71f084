#pragma once

#include "absl/status/statusor.h"
#include "comm/link.h"
#include "runtime/machine_costs.h"

namespace eagerpipe {

// Collective. Times one layer of each kind, the optimizer and the links between neighbours, frees all that it
// allocated, and gives every rank the same costs. All ranks work at once, as they do in a step.
// `sharers` is how many use rank 0's GPU.
absl::StatusOr<MachineCosts> MeasureCosts(const RunSpec& spec, int sharers, const Transport& transport,
                                          Peers& peers, Device& device);

}  // namespace eagerpipe
