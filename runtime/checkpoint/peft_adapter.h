#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {

// LoRA adapters as PEFT stores them.
struct PeftAdapter {
  ModelConfig model;  // with these adapters
  HfWeights weights;

  // Every key that changes the arithmetic is honoured or refused by name. The tensors say which matrices are
  // adapted, since target_modules may be a Python regular expression.
  static absl::StatusOr<PeftAdapter> Open(const std::filesystem::path& folder, const ModelConfig& base);
};

// For `TrainerOptions::load_adapters`.
WeightLoader PeftLoader(const std::filesystem::path& folder, const ModelConfig& base);

// Of a part of an adapter, in PEFT's file.
std::string PeftTensorName(const HfNaming& naming, const HfPart& part);

// The adapter_config.json of a model with adapters. PEFT looks for its base model at `base_name`.
std::string PeftConfigText(const ModelConfig& model, const std::string& base_name);

}  // namespace eagerpipe
