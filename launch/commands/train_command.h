#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/train/training_loop.h"

namespace eagerpipe {

// Collective. From `train`'s flags to a loop that is ready for its first step. `peers` outlives the result.
absl::StatusOr<std::unique_ptr<TrainingLoop>> StartTrainingLoop(Settings settings, Peers& peers);

}  // namespace eagerpipe
