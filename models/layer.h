#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device/arena.h"
#include "kernels/ops.h"
#include "models/config.h"
#include "models/parameters.h"

namespace eagerpipe {

// What layers are built from. All of it outlives them.
struct ModelContext {
  const ModelConfig& config;
  const Parameters& parameters;
  AttentionShape shape;  // of a micro-batch
  DType dtype;           // of activations
  bool separate_documents = false;
  Tensor rope_table;
};

AttentionShape ShapeOf(const ModelConfig& config, int micro_batch_size, int seq);

// One micro-batch's data, on the device.
struct MicroBatch {
  Tensor tokens, targets;  // I32 [tokens, 1]; a negative target is masked
  Tensor positions;        // likewise: each token's place in its document
  Tensor loss_scale;       // one F32: 1 / the step's unmasked tokens
  Tensor loss_sum;         // one F64, which the head adds to
  bool loss_only = false;  // no backward pass follows, so the head's `Forward` computes the loss
};

// One call of a layer.
struct Pass {
  Ops& ops;
  Stream& stream;  // the one that `ops` is bound to
  const MicroBatch& data;
  int slot;         // where this micro-batch's saved activations live
  bool accumulate;  // add to the gradients; the first backward pass of a step overwrites them

  int count = 1;  // `BackwardWeight` may take this many micro-batches at once, from consecutive slots
  bool whole_backward =
      false;  // `BackwardWeight` follows `BackwardInput` at once, before any other layer runs

  // This pass's rows of a tensor that has a micro-batch's rows for each slot.
  Tensor Saved(const Tensor& all_slots) const {
    return all_slots.Rows(slot * data.tokens.rows, count * data.tokens.rows);
  }
};

// A link in the model's chain. It takes the residual stream `x` and passes `y` on, both [tokens, hidden]. The
// embedding has no `x` and the head no `y`. Calls enqueue work and return.
class Layer {
 public:
  virtual ~Layer() = default;

  // Memory that a single call uses. All layers of a rank share it.
  virtual void AllocateScratch(Arena& /*arena*/) {}

  // Memory that lasts from `Forward` to `BackwardWeight`, for `slots` micro-batches at once.
  virtual void AllocateSaved(Arena& /*arena*/, int /*slots*/) {}

  // Without `y` it only rebuilds what the backward pass needs.
  virtual void Forward(const Pass& pass, Tensor x, Tensor y) = 0;

  // `dx` may be `x`. Gradients that `BackwardWeight` needs are written over saved activations that are dead.
  virtual void BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) = 0;

  virtual void BackwardWeight(const Pass& pass, Tensor dy) = 0;
};

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context);
std::unique_ptr<Layer> CreateAttention(const ModelContext& context, int layer);
std::unique_ptr<Layer> CreateMlp(const ModelContext& context, int layer);
std::unique_ptr<Layer> CreateHead(const ModelContext& context, int layer);

}  // namespace eagerpipe
