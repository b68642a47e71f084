#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device/arena.h"
#include "kernels/ops.h"
#include "models/config.h"
#include "models/parameters.h"

namespace eagerpipe {

inline constexpr int64_t kFewestHeadChunkTokens = 2048;

// What layers are built from. All of it outlives them.
struct ModelContext {
  const ModelConfig& config;
  const Parameters& parameters;
  AttentionShape shape;  // of a micro-batch, with this tensor rank's heads
  DType dtype;           // of activations
  bool separate_documents = false;
  Share tensor;  // this rank's slice of each product, and its tokens of the residual stream
  bool defers_weight_grads = true;  // some W does not follow its I at once
  Tensor rope_table;

  bool is_sliced() const { return tensor.count > 1; }
  int64_t own_tokens() const { return shape.tokens() / tensor.count; }
};

// The ranks that share a layer. Calls enqueue work on the pass's stream; all ranks make the same ones.
class TensorGroup {
 public:
  virtual ~TensorGroup() = default;

  // `part` is this rank's rows of `whole`, and may lie at its place there.
  virtual void AllGather(Tensor whole, Tensor part) = 0;
  virtual void ReduceScatter(Tensor part, Tensor whole) = 0;
};

// A layer's tensors, in the order of its forward pass. `kWide` is what its first product gives, which in the
// head is the logits, and `kCore` is what its second takes.
enum class Spot : uint8_t { kInput, kNormed, kWide, kCore, kOutput };
inline constexpr int kSpots = 5;

// Is shown the tensors inside a layer, which last only until the layer enqueues more. Each tensor rank shows
// its own part, and logits come in chunks.
class Tap {
 public:
  virtual ~Tap() = default;

  // The last `padding` columns are no part of the tensor. It holds garbage unless `IsWritten`.
  virtual void See(Spot spot, bool is_gradient, Tensor tensor, int64_t padding) = 0;
};

// In FP8, some tensors go straight from the kernel that computes them into scaled copies.
inline bool IsWritten(LayerKind layer, Spot spot, bool is_gradient, bool fp8) {
  return !fp8 || layer == LayerKind::kAttention || spot != (is_gradient ? Spot::kWide : Spot::kCore);
}

AttentionShape ShapeOf(const ModelConfig& config, int micro_batch_size, int seq, int tensor_ranks = 1);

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
  Stream& stream;      // the one that `ops` is bound to
  TensorGroup* group;  // null unless layers are sliced
  const MicroBatch& data;
  int slot;         // where this micro-batch's saved activations live
  bool accumulate;  // add to the gradients; the first backward pass of a step overwrites them

  int count = 1;  // `BackwardWeight` may take this many micro-batches at once, from consecutive slots
  bool whole_backward =
      false;  // `BackwardWeight` follows `BackwardInput` at once, before any other layer runs

  Tap* tap = nullptr;

  void Show(Spot spot, Tensor tensor, int64_t padding = 0) const {
    if (tap != nullptr) tap->See(spot, /*is_gradient=*/false, tensor, padding);
  }
  void ShowGradient(Spot spot, Tensor tensor, int64_t padding = 0) const {
    if (tap != nullptr) tap->See(spot, /*is_gradient=*/true, tensor, padding);
  }

  // This pass's rows of a tensor that has a micro-batch's rows for each slot.
  Tensor Saved(const Tensor& all_slots) const { return Saved(all_slots, data.tokens.rows); }
  Tensor Saved(const Tensor& all_slots, int64_t rows_in_a_slot) const {
    return all_slots.Rows(slot * rows_in_a_slot, count * rows_in_a_slot);
  }
};

// A link in the model's chain. It takes the residual stream `x` and passes `y` on, both [own tokens, hidden].
// The embedding has no `x` and the head no `y`. Calls enqueue work and return.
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

// Whether `BackwardWeight` computes a parameter's gradient. `BackwardInput` computes the others'.
inline bool IsLeftToBackwardWeight(const ModelConfig& config, const ParameterSpec& parameter) {
  return !parameter.is_vector && KindOfLayer(config, parameter.layer) != LayerKind::kHead;
}

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context);
std::unique_ptr<Layer> CreateAttention(const ModelContext& context, int layer);
std::unique_ptr<Layer> CreateMlp(const ModelContext& context, int layer);
std::unique_ptr<Layer> CreateHead(const ModelContext& context, int layer);

}  // namespace eagerpipe
