#include "runtime/data/vocabulary.h"

#include <xxhash.h>

#include <nlohmann/json.hpp>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<Vocabulary> Vocabulary::Read(const std::filesystem::path& tokenizer_json) {
  EP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(tokenizer_json));
  absl::StatusOr<Vocabulary> vocabulary = Parse(text);
  EP_RETURN_IF_ERROR(WithContext(tokenizer_json.string(), vocabulary.status()));
  return vocabulary;
}

absl::StatusOr<Vocabulary> Vocabulary::Parse(const std::string& text) {
  EP_ASSIGN_OR_RETURN(nlohmann::json json, ParseJsonObject(text));
  Vocabulary result;
  try {
    const nlohmann::json& listed = json.at("model").at("vocab");
    if (listed.is_array()) {  // Unigram: a token and its score, in the order of ids
      for (int64_t id = 0; id < std::ssize(listed); ++id) listed[id].at(0).get_to(result.tokens_[id]);
    } else {
      for (const auto& [token, id] : listed.items()) result.tokens_[id.get<int64_t>()] = token;
    }
    result.size_before_adding_ = result.size();
    for (const nlohmann::json& added : json["added_tokens"]) {
      added.at("content").get_to(result.tokens_[added.at("id").get<int64_t>()]);
    }
  } catch (const nlohmann::json::exception& error) {
    return Invalid("it is not a tokenizer: %s", error.what());
  }
  return result;
}

std::string Vocabulary::Hash(int64_t size) const {
  std::string lines;
  for (const auto& [id, token] : tokens_) {
    if (id < size) absl::StrAppend(&lines, id, " ", token, "\n");
  }
  return absl::StrFormat("%016x", XXH64(lines.data(), lines.size(), 0));
}

}  // namespace eagerpipe
