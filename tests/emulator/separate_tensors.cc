// In an arena, a kernel that runs past its tensor lands in the next one, where no sanitizer sees it. So the
// program that has AddressSanitizer is linked with this around `Arena::Allocate`: sizes stay as they are, and
// each tensor gets pages of its own. Tensors that share memory in turn are apart here; every other build of
// the tests has the true layout.
#include "kernels/device/arena.h"
#include "tests/emulator/memory.h"

namespace eagerpipe::emulator {

Tensor AllocateInPlace(Arena* arena, DType dtype, int64_t rows, int64_t cols) asm("__real_" ARENA_ALLOCATE);
Tensor AllocateApart(Arena* arena, DType dtype, int64_t rows, int64_t cols) asm("__wrap_" ARENA_ALLOCATE);

Tensor AllocateApart(Arena* arena, DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor = AllocateInPlace(arena, dtype, rows, cols);
  if (!tensor.empty() && IsOnDevice(tensor.data)) tensor.data = SeparateCopyOf(tensor.data, tensor.bytes());
  return tensor;
}

}  // namespace eagerpipe::emulator
