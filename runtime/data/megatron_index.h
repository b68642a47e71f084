#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "runtime/data/mapped_file.h"

namespace eagerpipe {

// What the .idx of a Megatron data set says of its .bin.
struct MegatronIndex {
  int token_bytes = 0;
};

// Checks the header against both files' sizes, in constant time.
absl::StatusOr<MegatronIndex> ParseMegatronIndex(Bytes index, int64_t bin_bytes);

}  // namespace eagerpipe
