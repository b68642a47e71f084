#pragma once

#include <cstdint>

namespace eagerpipe {

inline constexpr int64_t kMatmulWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper
inline constexpr int64_t kMaxNormBlocks = 1024;             // each leaves one row of partial weight gradients

}  // namespace eagerpipe
