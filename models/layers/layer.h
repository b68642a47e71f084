#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "kernels/device/arena.h"
#include "kernels/ops.h"
#include "models/layers/config.h"
#include "models/params/parameters.h"

namespace eagerpipe {

inline constexpr int64_t kFewestHeadChunkTokens = 2048;

// What one job works on: `seq` tokens from each of `batch` samples, which have `slices` times as many.
struct MicroBatchShape {
  int batch = 0, seq = 0;
  int slices = 1;

  int64_t tokens() const { return int64_t{batch} * seq; }
};

// What a stage's backward pass computes again, in order of the memory that it saves.
enum class Recompute : uint8_t { kNothing, kAllButAttention, kAll };
inline constexpr std::array kRecomputes = {Recompute::kNothing, Recompute::kAllButAttention, Recompute::kAll};

// The pools of memory that recompute does not rebuild. Their numbers of slots, or a pass's slot in each.
struct KeptSlots {
  int saved = 0;      // as `Pool::kSaved`: for one job's tokens
  int keys = 0;       // for all of a micro-batch's slices: their keys and values, and their experts' counts
  int key_grads = 0;  // likewise, and only with several slices
};

// What layers are built from. All of it outlives them.
struct ModelContext {
  const ModelConfig& config;
  const Parameters& parameters;
  MicroBatchShape shape;
  DType dtype;  // of activations
  bool separate_documents = false;
  Share tp;                         // this rank's shard of each matmul, and its tokens of the residual stream
  double aux_loss_scale = 0;        // of one micro-batch's auxiliary loss, in the step's objective
  bool defers_weight_grads = true;  // some W does not follow its I at once
  int weight_group = 1;             // the most micro-batches that one W takes
  Recompute recompute = Recompute::kNothing;
  std::vector<Tensor> rope_tables;   // by spec; none while memory is only counted
  std::vector<Tensor> expert_loads;  // by layer, likewise: the statistics that `Ops::CountLoad` adds to

  // If so, saved activations last only for one layer's pass, and cost little.
  bool recomputes() const { return recompute != Recompute::kNothing; }
  bool is_tensor_parallel() const { return tp.count > 1; }
  int64_t own_tokens() const { return shape.tokens() / tp.count; }
};

// The tensor-parallel ranks that share a layer. Calls enqueue work on the pass's stream; all ranks make the
// same ones.
class TensorGroup {
 public:
  virtual ~TensorGroup() = default;

  // `part` is this rank's rows of `whole`, and may lie at its place there.
  virtual void AllGather(Tensor whole, Tensor part) = 0;
  virtual void ReduceScatter(Tensor part, Tensor whole) = 0;
};

// A layer's tensors, in the order of its forward pass. In the head, the in-projection's output is the logits.
enum class HookPoint : uint8_t {
  kInput,
  kNormOutput,
  kInProjectionOutput,
  kOutProjectionInput,
  kOutProjectionOutput,  // only before a post-norm: otherwise the matmul adds the residual as it writes
  kOutput,
};
inline constexpr int kHookPoints = 6;

// Is shown the tensors inside a layer, which last only until the layer enqueues more. Each tensor-parallel
// rank shows its own part, and logits come in chunks.
class Hook {
 public:
  virtual ~Hook() = default;

  // The last `padding` columns are no part of the tensor. See also `LayerTraits::mixer_quantizes`.
  virtual void See(HookPoint point, bool is_gradient, Tensor tensor, int64_t padding) = 0;

  // In forward passes: this rank's first head of the first sample, and its tokens' logits in a router.
  virtual void SeeAttention(const AttentionHead& head) = 0;
  virtual void SeeRouterLogits(Tensor logits, int experts) = 0;
};

// One micro-batch's data, on the device.
struct MicroBatch {
  Tensor tokens, targets;  // I32 [tokens, 1]; a negative target is masked, or is padding
  Tensor positions;        // likewise: each token's place in its document
  Tensor loss_scale;       // one F32: 1 / the step's unmasked tokens
  Tensor loss_sum;         // one F64, which the head adds to
  bool loss_only = false;  // no backward pass follows, so the head's `Forward` computes the loss
};

// One call of a layer.
struct Pass {
  Ops& ops;
  Stream& stream;      // the one that `ops` is bound to
  TensorGroup* group;  // null without tensor parallelism
  const MicroBatch& data;
  int slot;         // where this micro-batch's saved activations live
  bool accumulate;  // add to the gradients; the first backward pass of a step overwrites them

  int count = 1;  // `BackwardWeight` may take this many micro-batches at once, from consecutive slots
  bool whole_backward =
      false;  // `BackwardWeight` follows `BackwardInput` at once, before any other layer runs

  Hook* hook = nullptr;
  bool is_recompute = false;  // this `Forward` has run before
  int slice = 0;
  KeptSlots kept;

  void Show(HookPoint point, Tensor tensor, int64_t padding = 0) const {
    if (hook != nullptr) hook->See(point, /*is_gradient=*/false, tensor, padding);
  }
  void ShowGradient(HookPoint point, Tensor tensor, int64_t padding = 0) const {
    if (hook != nullptr) hook->See(point, /*is_gradient=*/true, tensor, padding);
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

  // Memory that lasts under recompute too.
  virtual void AllocateKept(Arena& /*arena*/, const KeptSlots& /*slots*/) {}

  // Without `y` it only rebuilds what the backward pass needs.
  virtual void Forward(const Pass& pass, Tensor x, Tensor y) = 0;

  // `dx` may be `x`, and stays unwritten unless `LayerTuning::needs_input_grad`. Gradients that
  // `BackwardWeight` needs are written over saved activations that are dead.
  virtual void BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) = 0;

  virtual void BackwardWeight(const Pass& pass, Tensor dy) = 0;
};

}  // namespace eagerpipe
