#include "runtime/engine/fp8_range.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Where a tensor's largest magnitude may land. At `least`, eight powers of two below it are still normal
// numbers in E4M3, and thirteen in E5M2.
struct FormatRange {
  float least, target, most;
};
constexpr FormatRange kE4M3Range = {kTargetE4M3 / (1 << 6), kTargetE4M3, kLargestE4M3},
                      kE5M2Range = {kTargetE5M2 / (1 << 12), kTargetE5M2, kLargestE5M2};

// No scale suits zeros or infinities better than another.
bool IsInRange(const Fp8Scale& scale, const FormatRange& range) {
  if (scale.largest == 0 || !std::isfinite(scale.largest)) return true;
  const float scaled = scale.largest * scale.factor;
  if (scale.recent_largest == 0 || scaled > range.most) return false;
  return scaled >= range.least || scale.largest < kSmallestScaled;
}

void RefitOne(Fp8Scale& scale, const FormatRange& range, float unit) {
  if (!IsInRange(scale, range)) {
    scale.recent_largest = 0;
    RememberLargest(scale, unit);
    ChooseFactor(scale, unit, range.target);
  }
  scale.largest = 0;
}

}  // namespace

absl::StatusOr<Fp8Range> Fp8Range::Create(Device& device, Stream& stream, Tensor scales) {
  Fp8Range range;
  range.stream_ = &stream;
  range.host_ = range.device_ = scales;
  if (scales.empty()) return range;
  EP_ASSIGN_OR_RETURN(range.host_memory_, device.Allocate(scales.bytes(), MemoryKind::kPinnedHost));
  range.host_.data = range.host_memory_.get();
  return range;
}

void Fp8Range::Fetch() {
  if (!host_.empty()) stream_->Copy(host_, device_);
}

bool Fp8Range::Fits() const {
  return std::ranges::all_of(rows(), [](const LinearScales& scales) {
    return IsInRange(scales.weight, kE4M3Range) && IsInRange(scales.input, kE4M3Range) &&
           IsInRange(scales.output_grad, kE5M2Range);
  });
}

void Fp8Range::Refit(float loss_scale) {
  for (LinearScales& scales : rows()) {
    RefitOne(scales.weight, kE4M3Range, 1);
    RefitOne(scales.input, kE4M3Range, 1);
    RefitOne(scales.output_grad, kE5M2Range, loss_scale);
  }
  if (!host_.empty()) stream_->Copy(device_, host_);
}

std::vector<LinearScales> Fp8Range::Copy() const { return {rows().begin(), rows().end()}; }

void Fp8Range::Restore(const std::vector<LinearScales>& scales) {
  std::ranges::copy(scales, rows().begin());
  if (!host_.empty()) stream_->Copy(device_, host_);
}

}  // namespace eagerpipe
