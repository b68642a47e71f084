#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/families/hf_config.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {

inline constexpr const char* kHfConfigFile = "config.json";
inline constexpr const char* kHfGenerationFile = "generation_config.json";
inline constexpr const char* kHfTokenizerFile = "tokenizer.json";
inline constexpr const char* kHfWeightsFile = "model.safetensors";
inline constexpr const char* kHfIndexFile = "model.safetensors.index.json";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// All that an export needs beside the trained weights.
struct HfFiles {
  std::map<std::string, std::string> texts;  // by file: the config, the tokenizer and the generation settings
  std::map<std::string, std::string> dtypes;  // by the source's name for a tensor; empty for random weights
  MappedTensors passed_through;  // the source's tensors that do not train, such as a vision tower

  bool HasTokenizer() const;

  // `edit` gets the object in a JSON file, or an empty one. The file keeps its bytes if that does not change.
  absl::Status EditJson(const std::string& name, const std::function<void(nlohmann::json&)>& edit);

  // Takes all in `folder`, which holds a tokenizer and no more, in place of its own tokenizer.
  absl::Status TakeTokenizer(const std::filesystem::path& folder);

  // For files with no tokenizer: that in a model's folder, with its generation settings and special tokens.
  absl::Status TakeTokenizerOfModel(const std::filesystem::path& folder);
};

// `typed` is what `FindModel` was given. With `from_checkpoint`, the source's weights are not looked at and
// the checkpoint's files are taken, except for the config, and a tokenizer if it has none.
absl::StatusOr<HfFiles> CollectHfFiles(const std::string& typed, const ModelSource& model,
                                       const std::optional<HfFiles>& from_checkpoint);

}  // namespace eagerpipe
