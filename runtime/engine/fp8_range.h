#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kernels/fp8_scale.h"

namespace eagerpipe {

// FP8 scales come from earlier steps, so a pass over other data may saturate, or flush most values to zero.
// This finds such a pass from a copy of one rank's scales, and mends them so that it can run again.
class Fp8Range {
 public:
  // `scales` has a `LinearScales` in each row, or no rows. It and `stream` outlive the result.
  static absl::StatusOr<Fp8Range> Create(Device& device, Stream& stream, Tensor scales);

  // Enqueues the copy to the host. The other calls need the stream to have made it.
  void Fetch();

  // Whether every tensor of the pass was inside its scale's range.
  bool Fits() const;

  // Starts each scale that did not fit afresh, from what the pass met. `loss_scale` is the pass's. After
  // this and `Restore`, the weights must be quantised again.
  void Refit(float loss_scale);

  // The scales as fetched, and the way back to them.
  std::vector<LinearScales> Copy() const;
  void Restore(const std::vector<LinearScales>& scales);

 private:
  std::span<LinearScales> rows() const { return {host_.As<LinearScales>(), static_cast<size_t>(host_.rows)}; }

  Stream* stream_ = nullptr;
  Memory host_memory_;
  Tensor device_, host_;
};

}  // namespace eagerpipe
