#pragma once

#include <string>

#include "models/layers/layer.h"

namespace eagerpipe {

// The LoRA term of a linear layer, scale x A' B', for a weight of [outputs, inputs]. Each part of a fused
// weight has its own pair, so B is block-diagonal. With tensor parallelism its terms and gradients add up in
// the layer's own collectives. It reads plain tensors, in FP8 too.
class Adapter {
 public:
  // A call takes `tokens` rows. `scale` is the layer's own, on top of LoRA's.
  Adapter(const ModelContext& context, int layer, const std::string& role, int64_t tokens, double scale);

  bool exists() const { return a_.spec != nullptr; }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);

  // Saves x A', which the other two read.
  void ProjectDown(const Pass& pass, Tensor x) const;
  // y = its term + residual.
  void ProjectUp(const Pass& pass, Tensor y, Tensor residual) const;

  // Both gradients, which are too small to be worth a W pass. Then its term of `dx`, which may be `x` or
  // absent.
  void Backward(const Pass& pass, Tensor dx, Tensor x, Tensor dy) const;

 private:
  bool is_block_diagonal() const { return b_.weight.rows < outputs_ || layout_.blocks > 1; }
  Tensor FullB(Ops& ops) const;

  const Parameter &a_, &b_;
  int64_t tokens_, outputs_;
  float scale_ = 0;
  BlockDiagonal layout_;
  Tensor low_;                          // saved: [tokens, parts x rank]
  Tensor dlow_, full_b_, full_b_grad_;  // scratch
};

}  // namespace eagerpipe
