#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe {

// Hands out consecutive chunks of one block, which it does not own. With no block it only counts, so the
// code that lays a rank out also gives its size without a device. A copy hands out the same memory again:
// that is how buffers that are never live together share it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* block) : block_(block) {}

  // Aligned to 256 bytes.
  Tensor Allocate(DType dtype, int64_t rows, int64_t cols);

  // Moves past everything that `copy` has handed out.
  void Cover(const Arena& copy) { used_ = copy.used_ > used_ ? copy.used_ : used_; }

  int64_t used() const { return used_; }

 private:
  std::byte* block_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace eagerpipe
