#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "models/families/registry.h"

namespace eagerpipe {

// Gives `model` these keys of a config.json in place of its own.
void SetKeys(ModelConfig& model, const nlohmann::json& keys);

// Three blocks of awkward sizes, with all that the family can have: biases, multipliers, and a window of 5
// tokens on some blocks.
ModelConfig SmallModel(const std::string& model_type = "llama");

// All but the multimodal ones.
std::vector<std::string> TextModelTypes();

}  // namespace eagerpipe
