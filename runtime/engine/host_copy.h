#pragma once

#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"

namespace eagerpipe {

// Blocking copies of FP32 values to and from FP32 or BF16 tensors on a device, through a small pinned buffer.
// Not for use in a step.
class HostCopier {
 public:
  static absl::StatusOr<HostCopier> Create(Device& device, Stream& stream);

  // `fill(first, values)` gives the elements from index `first` on.
  void Upload(Tensor to, const std::function<void(int64_t first, std::span<float> values)>& fill);
  void Upload(Tensor to, std::span<const float> values);

  std::vector<float> Download(Tensor from);

 private:
  HostCopier(Stream& stream, Memory buffer) : stream_(&stream), buffer_(std::move(buffer)) {}

  // Calls `body(first, device piece, host piece)` on each buffer-sized piece of `tensor`.
  void ForEachChunk(Tensor tensor, const std::function<void(int64_t, Tensor, Tensor)>& body);

  Stream* stream_;
  Memory buffer_;
};

}  // namespace eagerpipe
