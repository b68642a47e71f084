#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/layers/config.h"

namespace eagerpipe {

// Reads a Hugging Face config.json as transformers 5 does. Every key that changes the arithmetic is honoured
// or refused by name.
absl::StatusOr<ModelConfig> ParseHfConfig(const nlohmann::json& json);

// The config.json of `config`, with its present vocabulary, in a spelling that transformers 4 reads too.
nlohmann::json HfConfigOf(const ModelConfig& config);

// The model whose config.json has `keys` in place of its own.
absl::StatusOr<ModelConfig> WithKeys(const ModelConfig& config, const nlohmann::json& keys);

// The model with its context extended `factor` times by YaRN, from `original` positions or else its own. A
// model that has YaRN keeps that one's other keys.
absl::StatusOr<ModelConfig> WithYarn(const ModelConfig& config, double factor, std::optional<int> original);

// These edit a config.json that parses. The limit on positions stays if RoPE's scaling follows from it.
void SetVocabulary(nlohmann::json& config, int vocabulary);
void RaiseMaxPositions(nlohmann::json& config, int positions);
void TakeYarnOf(nlohmann::json& config, const ModelConfig& model);  // if that has it

struct ModelSource {
  ModelConfig config;
  std::optional<std::filesystem::path> folder;  // holds the weights; without it they are random
  std::optional<std::string> hub_name;  // if `folder` is in the Hugging Face cache, and so may lack files
  bool is_preset = false;
};

// `model` is a path to a Hugging Face folder or a config.json, or else the name of a preset, or org/name of a
// model in the Hugging Face cache. Only the config is read. A multimodal config without weights gives its
// text model.
absl::StatusOr<ModelSource> FindModel(const std::string& model);

}  // namespace eagerpipe
