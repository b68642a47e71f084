#pragma once

#include <cstdint>

namespace eagerpipe {

// Tokens, documents or samples from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
};

}  // namespace eagerpipe
