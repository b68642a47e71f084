#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace eagerpipe {

inline constexpr int64_t kMaxRecordBytes = 1 << 22;

// PREFIX.meta.json, which launch/tokenize writes beside PREFIX.bin: how the tokens were made.
struct TokenRecord {
  std::string model;  // whose tokenizer it was, for messages
  int64_t vocabulary_size = 0;
  std::string vocabulary_hash;  // see `Vocabulary::Hash`
  int64_t tokens = 0, documents = 0;
  bool chat = false;  // documents are conversations, and PREFIX.mask marks their targets

  // A record may lack any of these.
  std::string content_hash;  // of all that the script wrote
  std::optional<int64_t> bos_token_id, eos_token_id, pad_token_id;
  std::vector<int64_t> end_token_ids;                // those that end what the data teaches
  std::vector<std::string> stop_strings;             // likewise, where a turn ends in plain text
  std::vector<std::vector<int64_t>> stop_sequences;  // the ids by which such a string is known
  std::string chat_template;
};

absl::StatusOr<TokenRecord> ParseTokenRecord(absl::string_view text);

}  // namespace eagerpipe
