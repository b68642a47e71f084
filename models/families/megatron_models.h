#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "models/families/megatron_shape.h"
#include "models/layers/config.h"

// Between Megatron-LM's one model with many switches, and the families that transformers can load.
namespace eagerpipe {

// `shape` has its layers, hidden size, heads, positions and padded vocabulary.
absl::StatusOr<MegatronShape> WithMegatronDefaults(MegatronShape shape);

// For each family that Megatron-LM can describe, its model that comes closest to `shape`, which has its
// defaults. They start from weights that are drawn as Megatron-LM's are.
absl::StatusOr<std::vector<ModelConfig>> ModelsNear(const MegatronShape& shape);

// `asked`, with what `model` has in place of each member that its arithmetic decides. The first block stands
// for all.
MegatronShape ShapeOf(const ModelConfig& model, MegatronShape asked);

}  // namespace eagerpipe
