#pragma once

#include <cstdint>

#include "kernels/op_arguments.h"

namespace eagerpipe {

inline constexpr int64_t kMatmulWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper
inline constexpr int64_t kMaxPartialRows = 1024;            // of a sum over rows, before they are added up

// A BF16 bias on the scores of each sequence, which keeps documents apart.
inline int64_t DocumentMaskBytes(const AttentionShape& shape) {
  return RoundUp(shape.tokens() * shape.seq * 2, 256);
}

}  // namespace eagerpipe
