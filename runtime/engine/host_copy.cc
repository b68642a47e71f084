#include "runtime/engine/host_copy.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

constexpr int64_t kChunkElements = 1 << 20;

}  // namespace

absl::StatusOr<HostCopier> HostCopier::Create(Device& device, Stream& stream) {
  EP_ASSIGN_OR_RETURN(Memory buffer,
                      device.Allocate(kChunkElements * SizeOf(DType::kF32), MemoryKind::kPinnedHost));
  return HostCopier(stream, std::move(buffer));
}

void HostCopier::ForEachChunk(Tensor tensor, const std::function<void(int64_t, Tensor, Tensor)>& body) {
  const Tensor column = tensor.Flat();
  for (int64_t first = 0; first < column.rows; first += kChunkElements) {
    const int64_t count = std::min(kChunkElements, column.rows - first);
    body(first, column.Rows(first, count), {buffer_.get(), tensor.dtype, count, 1});
  }
}

void HostCopier::Upload(Tensor to, const std::function<void(int64_t, std::span<float>)>& fill) {
  std::vector<float> wide;
  ForEachChunk(to, [&](int64_t first, Tensor device, Tensor host) {
    if (host.dtype == DType::kF32) {
      fill(first, {host.As<float>(), static_cast<size_t>(host.rows)});
    } else {
      wide.resize(host.rows);
      fill(first, wide);
      std::ranges::transform(wide, host.As<BFloat16>(), [](float value) { return BFloat16(value); });
    }
    stream_->Copy(device, host);
    stream_->Synchronize();
  });
}

void HostCopier::Upload(Tensor to, std::span<const float> values) {
  Upload(to, [&](int64_t first, std::span<float> chunk) {
    std::ranges::copy(values.subspan(first, chunk.size()), chunk.begin());
  });
}

std::vector<float> HostCopier::Download(Tensor from) {
  std::vector<float> values(from.size());
  ForEachChunk(from, [&](int64_t first, Tensor device, Tensor host) {
    stream_->Copy(host, device);
    stream_->Synchronize();
    WithFloatType<BFloat16>(host.dtype, [&]<typename T>() {
      std::transform(host.As<T>(), host.As<T>() + host.rows, &values[first],
                     [](T value) { return static_cast<float>(value); });
    });
  });
  return values;
}

}  // namespace eagerpipe
