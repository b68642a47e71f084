#pragma once

#include <vector>

#include "models/config.h"

namespace eagerpipe {

// [seq, head_dim], as `Ops::Rope` reads it.
std::vector<float> RopeTable(const ModelConfig& config, int seq);

}  // namespace eagerpipe
