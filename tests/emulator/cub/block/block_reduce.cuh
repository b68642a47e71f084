// In place of CUB's, which is inline PTX. As there, it has one barrier, only thread 0 gets the result, and
// that thread still reads the storage after the barrier.
#pragma once

namespace cub {

template <typename T, int kThreads>
class BlockReduce {
 public:
  struct TempStorage {
    T values[kThreads];
  };

  explicit BlockReduce(TempStorage& storage) : values_(storage.values) {}

  template <typename Combine>
  T Reduce(T value, Combine combine) {
    if (blockDim.x != kThreads || blockDim.y * blockDim.z != 1)
      eagerpipe::emulator::FailInKernel("a BlockReduce is made for another size of block");
    values_[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x != 0) {
      std::memset(static_cast<void*>(&value), 0xFF, sizeof(T));
      return value;
    }
    for (int step = 1; step < kThreads; step *= 2) {
      for (int i = 0; i + step < kThreads; i += 2 * step) values_[i] = combine(values_[i], values_[i + step]);
    }
    return values_[0];
  }

 private:
  T* values_;
};

}  // namespace cub
