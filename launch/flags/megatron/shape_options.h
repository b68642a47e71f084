#pragma once

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "models/families/hf_config.h"

// From the flags of a model's shape to the model.
namespace eagerpipe {

// The --model that those flags build.
inline constexpr const char* kModelFromFlags = "from-flags";

bool HasShapeFlags(const Settings& settings);

// Fills in the sizes that follow from other flags and from files, so that a run's records do not depend on
// those: the positions, the vocabulary and its padding.
absl::Status CompleteShape(Settings& settings);

// After `CompleteShape`. Refuses a shape that no family has.
absl::StatusOr<ModelSource> BuildModel(const MegatronShape& shape);

// Refuses flags that disagree with `model`. Random weights take --init-method-std.
absl::StatusOr<ModelSource> WithShapeFlags(ModelSource model, const Settings& settings);

}  // namespace eagerpipe
