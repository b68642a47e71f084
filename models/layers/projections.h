#pragma once

#include "models/layers/linear.h"
#include "models/layers/residual_layer.h"

namespace eagerpipe {

// Of a mixer with `mixer_inputs` and `mixer_outputs` columns, whose own work is `mixer`.
LayerWork ProjectionsWork(const ProjectionRoles& roles, const WorkInputs& inputs, double mixer_inputs,
                          double mixer_outputs, LayerWork mixer);

// The branch scale Out(Mixer(In(x))), which attention and the MLP both are.
class Projections : public Branch {
 public:
  Projections(const ResidualSpec& spec, const ProjectionRoles& roles, const ModelContext& context, int layer);

  Reads reads() const final;
  Tensor out_bias_grad() const final { return out_.bias_grad(); }

  void AllocateScratch(Arena& arena) override;
  void AllocateSaved(Arena& arena, int slots) override;
  void Forward(const Pass& pass, Tensor out, Tensor in, Tensor residual) final;
  void BackwardInput(const Pass& pass, Tensor din, Tensor in, Tensor dout) final;
  void BackwardWeight(const Pass& pass, Tensor in, Tensor dout) final;

 protected:
  // From the in-projection's output, which it may change if `BackwardReadsMixed`, to the out-projection's
  // input.
  virtual void MixerForward(const Pass& pass, Tensor projected, const Operand& mixed) = 0;
  // Where the gradient of `projected` goes: over it, unless there is a better place.
  virtual Tensor ProjectedGradient(const Pass& /*pass*/, Tensor projected) const { return projected; }
  // Writes `dprojected` and the gradient of the in-projection's bias. `mixed` is valid only if
  // `BackwardReadsMixed`.
  virtual void MixerBackward(const Pass& pass, const Operand& dprojected, Tensor projected, Tensor mixed,
                             Tensor dmixed) = 0;
  virtual bool BackwardReadsMixed() const = 0;

  const ModelContext& context() const { return context_; }
  Tensor in_bias_grad() const { return in_.bias_grad(); }

 private:
  // An adapter computes it again, unless the whole layer does.
  bool SavesMixed() const {
    return BackwardReadsMixed() || (out_.has_adapter() ? context_.recomputes() : out_.WeightGradReadsPlain());
  }
  Tensor Mixed(const Pass& pass) const { return SavesMixed() ? pass.Saved(mixed_) : dmixed_; }

  ModelContext context_;
  Linear in_, out_;
  Tensor projected_, mixed_;  // saved
  Tensor dmixed_;             // scratch
};

}  // namespace eagerpipe
