#pragma once

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "models/families/hf_config.h"

namespace eagerpipe {

// The model that the flags name or describe.
absl::StatusOr<ModelSource> ResolveModel(const Settings& settings);

}  // namespace eagerpipe
