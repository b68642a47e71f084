#pragma once

#include "models/layer.h"
#include "models/linear.h"

namespace eagerpipe {

// y = x + Out(Core(In(Norm(x)))): the form that attention and the MLP share.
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
  virtual void CoreForward(const Pass& pass, Tensor wide, Tensor core) = 0;

  // Overwrites `wide` with its gradient.
  virtual void CoreBackward(const Pass& pass, Tensor wide, Tensor core, Tensor dcore) = 0;

  const ModelContext& context() const { return context_; }

 private:
  ModelContext context_;
  const Parameter& norm_;
  Linear in_, out_;
  Tensor inv_rms_, normed_, wide_, core_;  // saved
  Tensor dnormed_, dcore_;                 // scratch
};

}  // namespace eagerpipe
