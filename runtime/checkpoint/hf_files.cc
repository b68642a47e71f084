#include "runtime/checkpoint/hf_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {
namespace {

// A model's folder may also hold data, logs or keys, so a tokenizer's files and folders go by name.
// `config` is the text of tokenizer_config.json, which names any code of the tokenizer's own.
bool IsTokenizerFile(const std::string& name, const std::string& config) {
  constexpr std::array kPatterns = {"added_tokens*",
                                    "additional_chat_templates",
                                    "bpe.codes",
                                    "chat_template*",
                                    "merges*",
                                    "normalizer.json",
                                    "preprocessor_config.json",
                                    "processor_config.json",
                                    "special_tokens_map*",
                                    "tekken*",
                                    "tokenization*",
                                    "tokenizer*",
                                    "vocab*",
                                    "*.bpe",
                                    "*.model",
                                    "*.model.v*",
                                    "*.spm",
                                    "*.tiktoken"};
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0; };
  if (matches("*.bin") || matches("*.safetensors")) return false;
  const std::string module = std::filesystem::path(name).stem();
  return std::ranges::any_of(kPatterns, matches) ||
         (matches("*.py") && absl::StrContains(config, absl::StrCat("\"", module, ".")));
}

// `name` is a file or a folder inside `root`.
absl::Status AddTexts(const std::filesystem::path& root, const std::filesystem::path& name, HfFiles& files) {
  if (std::error_code ignored; !std::filesystem::is_directory(root / name, ignored)) {
    EP_ASSIGN_OR_RETURN(files.texts[name], ReadTextFile(root / name));
    return absl::OkStatus();
  }
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> inside, ListFolder(root / name));
  for (const std::string& entry : inside) {
    if (!entry.starts_with('.')) EP_RETURN_IF_ERROR(AddTexts(root, name / entry, files));
  }
  return absl::OkStatus();
}

bool IsModelsOwn(const std::pair<const std::string, std::string>& file) {
  return file.first == kHfConfigFile || file.first == kHfGenerationFile ||
         file.first.ends_with("processor_config.json");
}

}  // namespace

bool HfFiles::HasTokenizer() const { return !std::ranges::all_of(texts, IsModelsOwn); }

absl::Status HfFiles::EditJson(const std::string& name, const std::function<void(nlohmann::json&)>& edit) {
  const absl::StatusOr<nlohmann::json> before = ParseJsonObject(texts.contains(name) ? texts[name] : "{}");
  EP_RETURN_IF_ERROR(WithContext(name, before.status()));
  nlohmann::json after = *before;
  edit(after);
  if (after != *before) texts[name] = after.dump(2) + "\n";
  return absl::OkStatus();
}

absl::Status HfFiles::TakeTokenizer(const std::filesystem::path& folder) {
  std::erase_if(texts, std::not_fn(IsModelsOwn));
  return AddTexts(folder, "", *this);
}

absl::Status HfFiles::TakeTokenizerOfModel(const std::filesystem::path& folder) {
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  const std::string settings = ReadTextFile(folder / "tokenizer_config.json").value_or("");
  for (const std::string& name : names) {
    if (name == kHfGenerationFile || IsTokenizerFile(name, settings))
      EP_RETURN_IF_ERROR(AddTexts(folder, name, *this));
  }
  EP_ASSIGN_OR_RETURN(const nlohmann::json theirs, ReadJsonObject(folder / kHfConfigFile));
  return EditJson(kHfConfigFile, [&](nlohmann::json& config) {
    for (const char* key : {"bos_token_id", "eos_token_id"}) {
      if (theirs.contains(key)) config[key] = theirs[key];
    }
  });
}

absl::StatusOr<HfFiles> CollectHfFiles(const std::string& typed, const ModelSource& model,
                                       const std::optional<HfFiles>& from_checkpoint) {
  std::optional<std::filesystem::path> config;
  if (std::error_code ignored; model.folder || std::filesystem::exists(typed, ignored))
    config = model.folder ? *model.folder / kHfConfigFile : std::filesystem::absolute(typed, ignored);
  HfFiles files = from_checkpoint.value_or(HfFiles());
  const bool lacks_passed =
      !model.config.naming.passed_prefixes.empty() && files.passed_through.tensors.empty();
  if (model.folder && (!from_checkpoint || lacks_passed)) {
    EP_ASSIGN_OR_RETURN(const HfWeights weights, HfWeights::Open(*model.folder, model.config));
    files.dtypes = weights.Dtypes();
    files.passed_through = weights.PassedThrough();
  }
  if (model.config.naming.passed_prefixes.empty()) files.passed_through = {};
  files.texts[kHfConfigFile] = HfConfigOf(model.config).dump(2) + "\n";
  // The neighbours of a config under another name may be any model's.
  if (config && config->filename() == kHfConfigFile && !files.HasTokenizer())
    EP_RETURN_IF_ERROR(files.TakeTokenizerOfModel(config->parent_path()));
  return files;
}

}  // namespace eagerpipe
