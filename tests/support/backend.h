#pragma once

#include <memory>
#include <vector>

#include "kernels/ops.h"

namespace eagerpipe {

// A device with a stream and its Ops, and tensors that live as long as it does.
class Backend {
 public:
  explicit Backend(DeviceKind kind, bool deterministic = false, int cpu_threads = 1);
  ~Backend();

  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }
  Ops& ops() { return *ops_; }

  Tensor Uninitialized(DType dtype, int64_t rows, int64_t cols);

  // Full of NaN, so that an element that is never written shows.
  Tensor Output(DType dtype, int64_t rows, int64_t cols);

  // Normal values that BF16 holds exactly, the same on every device and in both types.
  Tensor Random(DType dtype, int64_t rows, int64_t cols, float stddev = 1);

  // `values` are converted to `dtype`.
  Tensor Upload(DType dtype, int64_t rows, int64_t cols, const std::vector<float>& values);
  Tensor Scalar(float value) { return Upload(DType::kF32, 1, 1, {value}); }
  std::vector<float> Download(Tensor tensor);

 private:
  std::unique_ptr<Device> device_;
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Ops> ops_;
  uint64_t next_seed_ = 0;
};

}  // namespace eagerpipe
