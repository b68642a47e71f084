#pragma once

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "models/families/hf_config.h"
#include "runtime/checkpoint/base_model.h"

namespace eagerpipe {

// The model that the flags name or describe, with what they train of it. A checkpoint's model, `saved`,
// stands in for either where the flags are silent.
absl::StatusOr<ModelSource> ResolveModel(const Settings& settings, const ModelSource* saved = nullptr);

// Refuses folders that cannot both be written, and an adapter of a model that has none.
absl::Status CheckExportFlags(const Settings& settings, const ModelConfig& model,
                              const std::optional<BaseModel>& base);

}  // namespace eagerpipe
