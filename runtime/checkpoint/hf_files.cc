#include "runtime/checkpoint/hf_files.h"

#include <array>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "models/json_file.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {
namespace {

constexpr std::array kCarriedFiles = {"added_tokens.json",
                                      "chat_template.jinja",
                                      "chat_template.json",
                                      "generation_config.json",
                                      "merges.txt",
                                      "special_tokens_map.json",
                                      "tokenizer.json",
                                      "tokenizer.model",
                                      "tokenizer_config.json",
                                      "vocab.json"};

// The source's own keys, such as its special tokens, are kept.
absl::StatusOr<std::string> ExportedConfig(const std::optional<std::filesystem::path>& source,
                                           const ModelConfig& model, bool is_bf16) {
  const nlohmann::json ours = HfConfigOf(model);
  nlohmann::json config = ours;
  if (source) {
    EP_ASSIGN_OR_RETURN(config, ReadJsonObject(*source));
  }
  // transformers 4 would ignore version 5's spelling of RoPE, and silently take its defaults.
  config.erase("rope_parameters");
  for (const char* key : {"architectures", "rope_theta", "rope_scaling"}) {
    if (ours.contains(key)) config[key] = ours[key];
  }
  if (is_bf16) config["dtype"] = config["torch_dtype"] = "bfloat16";
  return config.dump(2) + "\n";
}

absl::StatusOr<HfFiles> FilesBeside(const std::filesystem::path& config, const ModelSource& model) {
  HfFiles files;
  if (model.folder) {
    EP_ASSIGN_OR_RETURN(const HfWeights weights,
                        HfWeights::Open(*model.folder, ParameterTable(model.config)));
    files.dtypes = weights.Dtypes();
  }
  if (config.filename() != kHfConfigFile) return files;  // its neighbours may be any model's
  for (const char* name : kCarriedFiles) {
    if (std::error_code ignored; !std::filesystem::exists(config.parent_path() / name, ignored)) continue;
    EP_ASSIGN_OR_RETURN(files.texts[name], ReadTextFile(config.parent_path() / name));
  }
  return files;
}

}  // namespace

absl::StatusOr<HfFiles> CollectHfFiles(const std::string& typed, const ModelSource& model,
                                       const std::optional<HfFiles>& from_checkpoint) {
  std::optional<std::filesystem::path> config;
  if (std::error_code ignored; std::filesystem::exists(typed, ignored))
    config = model.folder ? *model.folder / kHfConfigFile : std::filesystem::path(typed);
  HfFiles files = from_checkpoint.value_or(HfFiles());
  if (config && !from_checkpoint) {
    EP_ASSIGN_OR_RETURN(files, FilesBeside(*config, model));
  }
  EP_ASSIGN_OR_RETURN(files.texts[kHfConfigFile], ExportedConfig(config, model.config, files.dtypes.empty()));
  return files;
}

}  // namespace eagerpipe
