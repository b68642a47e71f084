#include "kernels/device/arena.h"

namespace eagerpipe {

Tensor Arena::Allocate(DType dtype, int64_t rows, int64_t cols) {
  constexpr int64_t kAlignment = 256;  // what cuBLASLt asks of a workspace
  const Tensor tensor{block_ == nullptr ? nullptr : block_ + used_, dtype, rows, cols};
  used_ += RoundUp(tensor.bytes(), kAlignment);
  return tensor;
}

}  // namespace eagerpipe
