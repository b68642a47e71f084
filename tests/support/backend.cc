#include "tests/support/backend.h"

#include <glog/logging.h>

#include <algorithm>
#include <limits>

#include "kernels/device/cpu_device.h"
#include "kernels/device/gpu.h"

namespace eagerpipe {
namespace {

template <typename Body>
void WithHostType(DType dtype, Body body) {
  if (dtype == DType::kBF16) body.template operator()<BFloat16>();
  if (dtype == DType::kF32) body.template operator()<float>();
  if (dtype == DType::kU8) body.template operator()<uint8_t>();
  if (dtype == DType::kF64) body.template operator()<double>();
  if (dtype == DType::kI32) body.template operator()<int32_t>();
}

}  // namespace

Backend::Backend(DeviceKind kind, bool deterministic, int cpu_threads)
    : device_(kind == DeviceKind::kCuda ? OpenGpu(0).value() : std::make_unique<CpuDevice>(cpu_threads)),
      stream_(device_->CreateStream(StreamPriority::kNormal)) {
  const int64_t workspace = WorkspaceBytes(kind, {{4, 2048, 32, 8, 128}, DType::kBF16, true}, kMaxHiddenSize);
  ops_ =
      CreateOps(*device_, *stream_, {deterministic, false, Uninitialized(DType::kU8, workspace, 1)}).value();
}

Backend::~Backend() { stream_->Synchronize(); }

Tensor Backend::Uninitialized(DType dtype, int64_t rows, int64_t cols) {
  memory_.push_back(device_->Allocate(rows * cols * SizeOf(dtype), MemoryKind::kDevice).value());
  return {memory_.back().get(), dtype, rows, cols};
}

Tensor Backend::Output(DType dtype, int64_t rows, int64_t cols) {
  const Tensor tensor = Uninitialized(dtype, rows, cols);
  ops_->FillNormal(tensor, 0, std::numeric_limits<float>::quiet_NaN(), 0);
  return tensor;
}

Tensor Backend::Random(DType dtype, int64_t rows, int64_t cols, float stddev) {
  const uint64_t seed = RandomBits(1, next_seed_++);
  constexpr int64_t kMostOnHost = 1 << 22;  // beyond this, only benchmarks ask
  if (rows * cols > kMostOnHost) {
    const Tensor tensor = Uninitialized(dtype, rows, cols);
    ops_->FillNormal(tensor, seed, 0, stddev);
    return tensor;
  }
  std::vector<float> values(rows * cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = float(BFloat16(stddev * StandardNormal(seed, i)));
  return Upload(dtype, rows, cols, values);
}

Tensor Backend::Upload(DType dtype, int64_t rows, int64_t cols, const std::vector<float>& values) {
  CHECK_EQ(std::ssize(values), rows * cols);
  const Tensor tensor = Uninitialized(dtype, rows, cols);
  const Memory host = device_->Allocate(tensor.bytes(), MemoryKind::kPinnedHost).value();
  WithHostType(dtype, [&]<typename T>() {
    std::ranges::transform(values, reinterpret_cast<T*>(host.get()),
                           [](float value) { return static_cast<T>(value); });
  });
  stream_->Copy(tensor, {host.get(), dtype, rows, cols});
  stream_->Synchronize();
  return tensor;
}

std::vector<float> Backend::Download(Tensor tensor) {
  const Memory memory = device_->Allocate(tensor.bytes(), MemoryKind::kPinnedHost).value();
  const Tensor host{memory.get(), tensor.dtype, tensor.rows, tensor.cols};
  stream_->Copy(host, tensor);
  stream_->Synchronize();
  std::vector<float> values(tensor.size());
  WithHostType(tensor.dtype, [&]<typename T>() {
    std::transform(host.As<T>(), host.As<T>() + host.size(), values.begin(),
                   [](T value) { return static_cast<float>(value); });
  });
  return values;
}

}  // namespace eagerpipe
