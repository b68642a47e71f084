#pragma once

#include <vector>

#include "runtime/planner/layout.h"

namespace eagerpipe {

// A small run on one tensor-parallel group, with a stage for each layer, so that each job times one. Its
// model has the embedding, some of the other specs, and the head, with fewer tokens in its vocabulary. Plan 0
// runs its W jobs singly, and plan 1, if there is one, in pairs.
struct TimingSample {
  RunSpec spec;
  Layout layout;
};

// Samples to run one after another, which between them have every spec of the model, and whose arenas take
// at most `bytes`. Empty if even the smallest would take more.
std::vector<TimingSample> TimingSamples(const RunSpec& spec, const DeviceModel& device, int64_t bytes);

}  // namespace eagerpipe
