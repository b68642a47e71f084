#pragma once

#include <optional>
#include <vector>

#include "models/layers/declaration.h"

namespace eagerpipe {

// Null for a layer that rotates nothing.
const RopeSpec* RopeOf(const LayerSpec& spec);

// [seq, rope.width()], as `Ops::Rope` reads it.
std::vector<float> RopeTable(const RopeSpec& rope, int seq);

void AddRopeFields(const std::optional<RopeSpec>& rope, Fields& fields);

}  // namespace eagerpipe
