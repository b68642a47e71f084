#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "models/layers/layer.h"

namespace eagerpipe {

// One step's tokens and targets, in pinned host memory. Jobs copy their own micro-batch to the device.
class Batch {
 public:
  static absl::StatusOr<Batch> Create(Device& device, int micro_batches, int micro_batch_size, int seq);

  int64_t samples() const { return tokens_.rows / seq_; }
  std::span<int32_t> Tokens(int64_t sample) { return Sample(tokens_, sample); }
  std::span<int32_t> Targets(int64_t sample) { return Sample(targets_, sample); }

  // Each token's place in its document: a 0 starts one, and the first is 0. They count 0 to seq - 1 until
  // they are changed, and matter only under `RunSpec::separate_documents`.
  std::span<int32_t> Positions(int64_t sample) { return Sample(positions_, sample); }

  // The unmasked ones.
  int64_t CountTargets() const;

  // Makes the loss a mean over `targets`, which all data-parallel ranks have together.
  void ScaleLoss(int64_t targets);
  float loss_scale() const { return *loss_scale_.As<float>(); }

  // In host memory, and with no `loss_sum`.
  MicroBatch MicroBatchAt(int index) const;

 private:
  Batch() = default;

  std::span<int32_t> Sample(const Tensor& tensor, int64_t sample) const {
    return {tensor.As<int32_t>() + sample * seq_, static_cast<size_t>(seq_)};
  }

  Memory memory_;
  Tensor tokens_, targets_, positions_;  // I32 [samples x seq, 1]
  int64_t seq_ = 0, micro_batch_tokens_ = 0;
  Tensor loss_scale_;
};

}  // namespace eagerpipe
