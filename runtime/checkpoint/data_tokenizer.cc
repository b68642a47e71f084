#include "runtime/checkpoint/data_tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/data/vocabulary.h"

namespace eagerpipe {
namespace {

constexpr const char *kTemplateFile = "chat_template.jinja", *kEndKey = "eos_token_id";

// A model's own tokenizer stays if it has all the data's tokens. Chat data's has the template, and wins a
// draw.
absl::StatusOr<bool> PrefersTokenizerOf(const TokenRecord& record, const HfFiles& files) {
  if (!files.texts.contains(kHfTokenizerFile)) return true;
  EP_ASSIGN_OR_RETURN(const Vocabulary own, Vocabulary::Parse(files.texts.at(kHfTokenizerFile)));
  return own.Hash(record.vocabulary_size) != record.vocabulary_hash ||
         (!record.chat_template.empty() && own.size() == record.vocabulary_size);
}

// transformers reads the file. Its older versions, and some servers, read the config's key.
absl::Status SetTemplate(const std::string& text, HfFiles& files) {
  if (files.texts.contains(kTemplateFile) && files.texts[kTemplateFile] == text) return absl::OkStatus();
  bool config_has_it = false;
  EP_RETURN_IF_ERROR(files.EditJson("tokenizer_config.json", [&](nlohmann::json& config) {
    config_has_it = config.contains("chat_template") && config["chat_template"].is_string();
    if (config_has_it) config["chat_template"] = text;
  }));
  files.texts.erase("chat_template.json");
  if (!config_has_it || files.texts.contains(kTemplateFile)) files.texts[kTemplateFile] = text;
  return absl::OkStatus();
}

// `held` is null, one id or a list.
void AddIds(nlohmann::json& held, const std::vector<int64_t>& ids) {
  for (const int64_t id : ids) {
    if (std::find(held.begin(), held.end(), id) != held.end()) continue;
    if (held.is_null()) {
      held = id;
      continue;
    }
    if (!held.is_array()) held = nlohmann::json::array({held});
    held.push_back(id);
  }
}

// Makes an end token follow each sequence. "stop_strings" would make generate() fail unless it is given a
// tokenizer.
void EndAfter(const std::vector<std::vector<int64_t>>& sequences, int64_t end_token,
              nlohmann::json& generation) {
  constexpr double kCertain = 1e4;  // is added to the logit
  for (std::vector<int64_t> ids : sequences) {
    ids.push_back(end_token);
    const nlohmann::json bias = nlohmann::json::array({ids, kCertain});
    nlohmann::json& biases = generation["sequence_bias"];
    if (!biases.is_array()) biases = nlohmann::json::array();
    if (std::find(biases.begin(), biases.end(), bias) == biases.end()) biases.push_back(bias);
  }
}

// The ids in the config of random weights are of some other tokenizer, or transformers' defaults.
absl::Status SetSpecialTokens(const TokenRecord& record, HfFiles& files) {
  files.texts.erase(kHfGenerationFile);
  return files.EditJson(kHfConfigFile, [&](nlohmann::json& config) {
    config["bos_token_id"] = record.bos_token_id ? nlohmann::json(*record.bos_token_id) : nullptr;
    config[kEndKey] = nullptr;
  });
}

// Without generation_config.json, transformers takes the config's tokens; with it, only its own.
absl::Status AddEndTokens(const TokenRecord& record, HfFiles& files) {
  std::vector<int64_t> ends = record.end_token_ids;
  if (record.eos_token_id) ends.push_back(*record.eos_token_id);
  nlohmann::json special = nlohmann::json::object();
  EP_RETURN_IF_ERROR(files.EditJson(kHfConfigFile, [&](nlohmann::json& config) {
    if (!ends.empty()) AddIds(config[kEndKey], ends);
    for (const char* key : {"bos_token_id", kEndKey, "pad_token_id"}) {
      if (config.contains(key) && !config[key].is_null()) special[key] = config[key];
    }
  }));
  if (ends.empty()) return absl::OkStatus();
  return files.EditJson(kHfGenerationFile, [&](nlohmann::json& generation) {
    if (generation.empty() && record.pad_token_id) special.emplace("pad_token_id", *record.pad_token_id);
    if (generation.empty()) generation = special;
    AddIds(generation[kEndKey], ends);
    EndAfter(record.stop_sequences, ends.back(), generation);
  });
}

}  // namespace

absl::StatusOr<std::vector<std::string>> TakeTokenizerOfData(std::vector<TokenFile> data, HfFiles& files) {
  std::erase_if(data, [](const TokenFile& file) { return !file.record(); });
  std::ranges::stable_sort(data, std::greater(), [](const TokenFile& file) {
    const TokenRecord& record = file.record().value();
    return std::pair(record.vocabulary_size, !record.chat_template.empty());
  });
  const auto lender = std::ranges::find_if(data, [](const TokenFile& file) {
    return PathExists(file.TokenizerFolder() + "/" + kHfTokenizerFile);
  });
  if (lender != data.end()) {
    EP_ASSIGN_OR_RETURN(const bool prefers, PrefersTokenizerOf(*lender->record(), files));
    const bool had_one = files.texts.contains(kHfTokenizerFile);
    if (prefers) EP_RETURN_IF_ERROR(files.TakeTokenizer(lender->TokenizerFolder()));
    if (files.dtypes.empty() && !had_one) EP_RETURN_IF_ERROR(SetSpecialTokens(*lender->record(), files));
  }

  std::vector<std::string> notes;
  if (!data.empty() && !files.HasTokenizer()) {
    notes.push_back(
        absl::StrFormat("%s is missing, so an export will have no tokenizer; tokenise the data again",
                        data[0].TokenizerFolder()));
  }
  const TokenFile* with_template = nullptr;
  for (const TokenFile& file : data) {
    const TokenRecord& record = *file.record();
    EP_RETURN_IF_ERROR(AddEndTokens(record, files));
    if (record.chat && record.content_hash.empty()) {
      notes.push_back(file.path() +
                      " does not record its chat template, so an export keeps the model's; if it "
                      "was made with --chat-template, tokenise it again");
    }
    for (const std::string& marker : record.stop_strings) {
      notes.push_back(absl::StrFormat(
          "turns end in \"%s\", which is plain text to this tokenizer. %s that as a stop string, or add it "
          "to the tokenizer as a special token and tokenise again",
          absl::CEscape(marker),
          record.stop_sequences.empty() ? "Give whatever serves the export"
                                        : "transformers will stop after it; give other servers"));
    }
    if (record.chat_template.empty()) continue;
    if (with_template == nullptr) with_template = &file;
    if (record.chat_template != with_template->record()->chat_template) {
      notes.push_back(
          absl::StrFormat("%s and %s were made with different chat templates; an export has the first's",
                          with_template->path(), file.path()));
    }
  }
  if (with_template != nullptr && files.HasTokenizer())
    EP_RETURN_IF_ERROR(SetTemplate(with_template->record()->chat_template, files));
  return notes;
}

}  // namespace eagerpipe
