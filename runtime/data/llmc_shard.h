#pragma once

#include "absl/status/statusor.h"
#include "runtime/base/mapped_file.h"

namespace eagerpipe {

// A token file of llm.c: a header of 256 i32 (magic, version, count), then the ids.
struct LlmcShard {
  Bytes tokens;
  int token_bytes = 0;
};

bool HasLlmcMagic(Bytes file);

// Checks the header against the file's size.
absl::StatusOr<LlmcShard> ParseLlmcShard(Bytes file);

}  // namespace eagerpipe
