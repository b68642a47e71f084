#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/engine/learning_rate.h"
#include "runtime/train/resume.h"

namespace eagerpipe {

// The rate of a run that ends at `last_step`. One that continues goes on from its checkpoint's rate, unless a
// flag of the rate has changed.
absl::StatusOr<LearningRate> ResolveLearningRate(const Settings& settings, const Resume& resume,
                                                 const Run& run, int64_t last_step);

}  // namespace eagerpipe
