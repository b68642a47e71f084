#pragma once

#include <memory>
#include <string>

#include "models/layers/declaration.h"
#include "models/layers/norm.h"

namespace eagerpipe {

// What lies between a residual layer's norms. It takes all tokens, [tokens, hidden], and gives this
// tensor-parallel rank's term of their output.
class Branch {
 public:
  // What its backward passes read again. They are given only the shape of the rest.
  struct Reads {
    bool input_in_i = false, input_in_w = false, output_grad_in_w = false;
  };

  virtual ~Branch() = default;

  virtual Reads reads() const = 0;
  // The sum of the rows of `dout`, times the layer's scale, is left to whichever kernel reads them anyway.
  virtual Tensor out_bias_grad() const { return {}; }

  virtual void AllocateScratch(Arena& arena) = 0;
  virtual void AllocateSaved(Arena& arena, int slots) = 0;
  virtual void AllocateKept(Arena& /*arena*/, const KeptSlots& /*slots*/) {}

  // out = its term + residual. `out` may be `in`; without it, it only rebuilds what the backward pass needs.
  virtual void Forward(const Pass& pass, Tensor out, Tensor in, Tensor residual) = 0;
  // `din` may be `in`, or absent.
  virtual void BackwardInput(const Pass& pass, Tensor din, Tensor in, Tensor dout) = 0;
  virtual void BackwardWeight(const Pass& pass, Tensor in, Tensor dout) = 0;
};

// The names of a branch's two projections.
struct ProjectionRoles {
  std::string in, out;
};

// What all residual layers declare alike. `branch` is the work between the norms.
LayerTraits ResidualTraits(const ResidualSpec& spec, const std::string& kind, const ProjectionRoles& roles);
Fields ResidualFields(const ResidualSpec& spec, const std::string& kind);
LayerWork ResidualWork(const ResidualSpec& spec, const WorkInputs& inputs, LayerWork branch);

// Whether the backward pass needs the gradient of the branch's input.
bool ReachesPreNorm(const LayerTuning& tuning);

// The form of `ResidualSpec`. With tensor parallelism, the norms and the residual work on each rank's tokens,
// and the branch on its shard of the width.
class ResidualLayer final : public Layer {
 public:
  ResidualLayer(const ResidualSpec& spec, const ModelContext& context, int layer,
                std::unique_ptr<Branch> branch);

  void AllocateScratch(Arena& arena) override;
  void AllocateSaved(Arena& arena, int slots) override;
  void AllocateKept(Arena& arena, const KeptSlots& slots) override { branch_->AllocateKept(arena, slots); }
  void Forward(const Pass& pass, Tensor x, Tensor y) override;
  void BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) override;
  void BackwardWeight(const Pass& pass, Tensor dy) override;

 private:
  // I computes the branch's input again, unless that is dearer than the memory.
  bool SavesNormed() const {
    return reads_.input_in_w ||
           (reads_.input_in_i && (context_.recomputes() || context_.is_tensor_parallel()));
  }
  bool SavesGatheredGrad() const {
    return context_.is_tensor_parallel() && context_.defers_weight_grads && reads_.output_grad_in_w;
  }
  Tensor Normed(const Pass& pass) const { return SavesNormed() ? pass.Saved(normed_) : dnormed_; }

  // out = Branch(normed) + residual, over this rank's tokens.
  void RunBranch(const Pass& pass, Tensor out, Tensor residual) const;
  // The gradient of the branch's output: over this rank's tokens, and all-gathered.
  Tensor OwnOutGrad(const Pass& pass, Tensor dy) const;
  Tensor WholeOutGrad(const Pass& pass, Tensor dy) const;

  ModelContext context_;
  float scale_;
  bool needs_input_grad_;
  Norm pre_norm_, post_norm_;
  std::unique_ptr<Branch> branch_;
  Branch::Reads reads_;
  Tensor pre_statistics_, normed_;     // saved
  Tensor post_statistics_, unnormed_;  // saved, for a post-norm
  Tensor dnormed_;                     // scratch
  Tensor gathered_grad_;               // either
};

}  // namespace eagerpipe
