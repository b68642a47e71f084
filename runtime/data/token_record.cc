#include "runtime/data/token_record.h"

#include <nlohmann/json.hpp>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

template <typename Value>
absl::Status ReadRecordField(const nlohmann::json& record, const char* key, Value& value) {
  const auto found = record.find(key);
  const bool has_type =
      found != record.end() &&
      (std::is_same_v<Value, int64_t> ? found->is_number_unsigned() && found->get<int64_t>() >= 0
                                      : found->type() == nlohmann::json(value).type());
  if (!has_type) return Invalid("\"%s\" is missing or damaged; tokenise the data again", key);
  found->get_to(value);
  return absl::OkStatus();
}

// Throws if a value is of another type.
void ReadOptionalFields(const nlohmann::json& json, TokenRecord& record) {
  const auto read = [&]<typename Value>(const char* key, Value& value) {
    if (json.contains(key) && !json[key].is_null()) json[key].get_to(value);
  };
  read("content_hash", record.content_hash);
  read("end_token_ids", record.end_token_ids);
  read("stop_strings", record.stop_strings);
  read("stop_sequences", record.stop_sequences);
  read("chat_template", record.chat_template);
  for (const auto& [key, id] : {std::pair("bos_token_id", &record.bos_token_id),
                                {"eos_token_id", &record.eos_token_id},
                                {"pad_token_id", &record.pad_token_id}}) {
    if (json.contains(key) && !json[key].is_null()) *id = json[key].get<int64_t>();
  }
}

}  // namespace

absl::StatusOr<TokenRecord> ParseTokenRecord(absl::string_view text) {
  constexpr int64_t kVersion = 1;
  if (std::ssize(text) > kMaxRecordBytes) {
    return Invalid("it has %d bytes, and a token record at most %d", text.size(), kMaxRecordBytes);
  }
  EP_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJsonObject(text));
  int64_t version = 0;
  EP_RETURN_IF_ERROR(ReadRecordField(json, "format_version", version));
  if (version != kVersion) {
    return Invalid("its format version is %d, and this eagerpipe reads %d; tokenise the data again", version,
                   kVersion);
  }
  TokenRecord record;
  EP_RETURN_IF_ERROR(ReadRecordField(json, "model", record.model));
  EP_RETURN_IF_ERROR(ReadRecordField(json, "vocabulary_size", record.vocabulary_size));
  EP_RETURN_IF_ERROR(ReadRecordField(json, "vocabulary_hash", record.vocabulary_hash));
  EP_RETURN_IF_ERROR(ReadRecordField(json, "tokens", record.tokens));
  EP_RETURN_IF_ERROR(ReadRecordField(json, "documents", record.documents));
  EP_RETURN_IF_ERROR(ReadRecordField(json, "chat", record.chat));
  try {
    ReadOptionalFields(json, record);
  } catch (const nlohmann::json::exception& error) {
    return Invalid("it is damaged (%s); tokenise the data again", error.what());
  }
  return record;
}

}  // namespace eagerpipe
