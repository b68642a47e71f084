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

  void Allocate(Arena& arena, const MicroBatchShape& shape, int most_micro_batches) {
    shape_ = shape;
    for (Tensor* ids : {&data_.tokens, &data_.targets, &data_.positions})
      *ids = arena.Allocate(DType::kI32, most_micro_batches * shape.tokens(), 1).Rows(0, shape.tokens());
    data_.loss_scale = arena.Allocate(DType::kF32, 1, 1);
  }

  // Enqueues copies of micro-batches [first, first + count), or of one slice of the first. `batch` must keep
  // them until they have run.
  void Fill(Stream& stream, const Batch& batch, int first, int count, int slice, const Needs& needs) const {
    const MicroBatch host = batch.MicroBatchAt(first);
    const int runs = shape_.slices == 1 ? 1 : shape_.batch;
    const int64_t run = count * shape_.tokens() / runs;
    const auto copy = [&](Tensor MicroBatch::* ids) {
      for (int64_t i = 0; i < runs; ++i)
        stream.Copy((data_.*ids).Rows(i * run, run),
                    (host.*ids).Rows((i * shape_.slices + slice) * run, run));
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
  MicroBatchShape shape_;
};

}  // namespace eagerpipe
