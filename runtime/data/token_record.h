#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace eagerpipe {

inline constexpr int64_t kMaxRecordBytes = 1 << 16;

// PREFIX.meta.json, which launch/tokenize writes beside PREFIX.bin: how the tokens were made.
struct TokenRecord {
  std::string model;  // whose tokenizer it was, for messages
  int64_t vocabulary_size = 0;
  std::string vocabulary_hash;  // see `Vocabulary::Hash`
  int64_t tokens = 0, documents = 0;
  bool chat = false;  // documents are conversations, and PREFIX.mask marks their targets
};

absl::StatusOr<TokenRecord> ParseTokenRecord(absl::string_view text);

}  // namespace eagerpipe
