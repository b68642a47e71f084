#pragma once

#include "models/layer.h"
#include "models/linear.h"
#include "models/norm.h"

namespace eagerpipe {

// y = x + Out(Core(In(Norm(x)))): the form that attention and the MLP share. Among tensor ranks, the norm
// and the sum work on each rank's tokens, and the rest on its slice of the width.
class ResidualLayer : public Layer {
 public:
  ResidualLayer(const ModelContext& context, int layer);

  void AllocateScratch(Arena& arena) override;
  void AllocateSaved(Arena& arena, int slots) override;
  void Forward(const Pass& pass, Tensor x, Tensor y) final;
  void BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) final;
  void BackwardWeight(const Pass& pass, Tensor dy) final;

 protected:
  // May change `wide` in place.
  virtual void CoreForward(const Pass& pass, Tensor wide, const Operand& core) = 0;

  // Where the gradient of `wide` goes: over it, unless there is a better place.
  virtual Tensor WideGradient(const Pass& /*pass*/, Tensor wide) const { return wide; }

  // Writes `dwide` and the gradient of In's bias. It gets `core` only if it says that it reads it.
  virtual void CoreBackward(const Pass& pass, const Operand& dwide, Tensor wide, Tensor core,
                            Tensor dcore) = 0;
  virtual bool BackwardReadsCore() const = 0;

  const ModelContext& context() const { return context_; }
  Tensor in_bias_grad() const { return in_.bias_grad(); }

 private:
  // In FP8 the products keep their own copies, so the plain tensors pass through scratch memory.
  bool SavesNormed() const { return !in_.is_fp8(); }
  bool SavesCore() const { return !out_.is_fp8() || BackwardReadsCore(); }
  bool SavesGatheredGrad() const {
    return context_.is_sliced() && context_.defers_weight_grads && !out_.is_fp8();
  }

  // `dy` for all tokens, which `BackwardInput` gathers.
  Tensor WholeGrad(const Pass& pass, Tensor dy) const;

  ModelContext context_;
  Norm norm_;
  Linear in_, out_;
  Tensor statistics_, normed_, wide_, core_;  // saved
  Tensor dnormed_, dcore_;                    // scratch
  Tensor gathered_dy_;                        // either
};

}  // namespace eagerpipe
