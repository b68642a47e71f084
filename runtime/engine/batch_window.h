#pragma once

#include "kernels/device/arena.h"
#include "kernels/device/device.h"
#include "models/layers/layer.h"
#include "runtime/data/batch.h"

namespace eagerpipe {

// The device's copy of the micro-batches that one job works on. Its addresses never change, so one captured
// job serves any micro-batch, and its size does not depend on how many a step has.
class BatchWindow {
 public:
  struct Needs {
    bool tokens = false, targets = false, positions = false;
  };

  void Allocate(Arena& arena, int64_t micro_batch_tokens, int most_micro_batches) {
    tokens_ = micro_batch_tokens;
    for (Tensor* ids : {&data_.tokens, &data_.targets, &data_.positions})
      *ids = arena.Allocate(DType::kI32, most_micro_batches * tokens_, 1).Rows(0, tokens_);
    data_.loss_scale = arena.Allocate(DType::kF32, 1, 1);
  }

  // Enqueues copies of micro-batches [first, first + count), which `batch` must keep until they have run.
  void Fill(Stream& stream, const Batch& batch, int first, int count, const Needs& needs) const {
    const MicroBatch host = batch.MicroBatchAt(first);
    const auto copy = [&](Tensor MicroBatch::* ids) {
      stream.Copy((data_.*ids).Rows(0, count * tokens_), (host.*ids).Rows(0, count * tokens_));
    };
    if (needs.tokens) copy(&MicroBatch::tokens);
    if (needs.positions) copy(&MicroBatch::positions);
    if (!needs.targets) return;
    copy(&MicroBatch::targets);
    stream.Copy(data_.loss_scale, host.loss_scale);
  }

  const MicroBatch& data() const { return data_; }

 private:
  MicroBatch data_;
  int64_t tokens_ = 0;
};

}  // namespace eagerpipe
