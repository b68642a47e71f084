#pragma once

#include <string>

#include "models/layers/declaration.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"

namespace eagerpipe {

// The names of a residual layer's two projections.
struct ProjectionRoles {
  std::string in, out;
};

// What attention and the MLP declare alike. A mixer has `mixer_inputs` and `mixer_outputs` columns, and
// `mixer` holds its own work.
LayerTraits ResidualTraits(const ResidualSpec& spec, const std::string& kind, const ProjectionRoles& roles);
Fields ResidualFields(const ResidualSpec& spec, const std::string& kind);
LayerWork ResidualWork(const ResidualSpec& spec, const ProjectionRoles& roles, const WorkInputs& inputs,
                       double mixer_inputs, double mixer_outputs, LayerWork mixer);

// The form of `ResidualSpec`. With tensor parallelism, the norms and the residual work on each rank's tokens,
// and the rest on its shard of the width.
class ResidualLayer : public Layer {
 public:
  ResidualLayer(const ResidualSpec& spec, const ProjectionRoles& roles, const ModelContext& context,
                int layer);

  void AllocateScratch(Arena& arena) override;
  void AllocateSaved(Arena& arena, int slots) override;
  void Forward(const Pass& pass, Tensor x, Tensor y) final;
  void BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) final;
  void BackwardWeight(const Pass& pass, Tensor dy) final;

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
  // A projection's input is saved for its weight's gradient; in FP8 the matmuls keep their own copies. An
  // adapter needs it too, but computes it again unless that is dearer than the memory.
  bool SavesNormed() const {
    return in_.has_adapter() ? context_.recomputes || context_.is_tensor_parallel()
                             : in_.weight_trains() && !in_.is_fp8();
  }
  bool SavesMixed() const {
    return BackwardReadsMixed() ||
           (out_.has_adapter() ? context_.recomputes : out_.weight_trains() && !out_.is_fp8());
  }
  bool SavesGatheredGrad() const {
    return context_.is_tensor_parallel() && context_.defers_weight_grads && out_.weight_trains() &&
           !out_.is_fp8();
  }
  Tensor Normed(const Pass& pass) const { return SavesNormed() ? pass.Saved(normed_) : dnormed_; }
  Tensor Mixed(const Pass& pass) const { return SavesMixed() ? pass.Saved(mixed_) : dmixed_; }

  void BackwardThroughOut(const Pass& pass, Tensor dy, bool sums_bias);

  // out = Out(mixed) + residual, over this rank's tokens.
  void Project(const Pass& pass, Tensor out, const Operand& mixed, Tensor residual) const;
  // The gradient of the out-projection's output: over this rank's tokens, and all-gathered.
  Tensor OwnOutGrad(const Pass& pass, Tensor dy) const;
  Tensor WholeOutGrad(const Pass& pass, Tensor dy) const;

  ModelContext context_;
  float scale_;
  bool needs_input_grad_;
  Norm pre_norm_, post_norm_;
  Linear in_, out_;
  Tensor pre_statistics_, normed_, projected_, mixed_;  // saved
  Tensor post_statistics_, unnormed_;                   // saved, for a post-norm
  Tensor dnormed_, dmixed_;                             // scratch
  Tensor gathered_grad_;                                // either
};

}  // namespace eagerpipe
