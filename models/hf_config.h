#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/config.h"

namespace eagerpipe {

// Reads a Hugging Face config.json. Every key that changes the arithmetic is honoured or refused by name.
absl::StatusOr<ModelConfig> ParseHfConfig(const nlohmann::json& json);

// A config.json that `ParseHfConfig` reads back exactly. It uses the older spelling of RoPE's keys, which
// every version of transformers reads.
nlohmann::json HfConfigOf(const ModelConfig& config);

struct ModelSource {
  ModelConfig config;
  std::optional<std::filesystem::path> folder;  // holds the weights; without it they are random
};

// `model` is a path to a Hugging Face folder or a config.json, or else the name of a preset.
absl::StatusOr<ModelSource> FindModel(const std::string& model);

}  // namespace eagerpipe
