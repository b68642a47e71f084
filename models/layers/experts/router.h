#pragma once

#include <string>

#include "models/layers/parameter_list.h"
#include "models/layers/work.h"

namespace eagerpipe {

// Chooses each token's experts, and weighs them. Every tensor-parallel rank holds it whole, and gets all
// tokens' routing. Each rank computes a partial sum of the routing weights' gradient, and so of its own.
class Router {
 public:
  // Its weight is `role`, and any bias `role`.bias.
  static void DeclareParameters(const RouterSpec& spec, const std::string& role, int hidden,
                                ParameterList& list);
  static LayerWork DeclareWork(const RouterShape& shape, const std::string& role, const WorkInputs& inputs);

  // With `is_balanced` it counts its experts' load, adds the auxiliary loss's gradient, and shows its logits.
  Router(const RouterShape& shape, const ModelContext& context, int layer, const std::string& role,
         bool is_balanced);

  bool trains() const { return !weight_.grad.empty(); }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);
  void AllocateKept(Arena& arena, const KeptSlots& slots);

  void Forward(const Pass& pass, Tensor in) const;
  Routing Saved(const Pass& pass) const;

  // Where the gradient of `Routing::weights` goes before `Backward`.
  Tensor dweights() const { return dweights_; }
  // To the logits, and to its weight, which is too small to be worth a W pass. `in` is read only if that
  // trains.
  void Backward(const Pass& pass, Tensor in) const;
  void AddInputGrad(const Pass& pass, Tensor din) const;

 private:
  // Over all of a micro-batch's slices, so that the auxiliary loss does not depend on their number.
  ExpertLoad LoadOf(const Pass& pass) const {
    return {counts_.Rows(pass.kept.keys, 1), pass.data.targets, probabilities_.Rows(pass.kept.keys, 1)};
  }

  ModelContext context_;
  int layer_;
  const Parameter &weight_, &bias_;
  bool is_balanced_;
  bool counts_load_;               // the first tensor-parallel rank does it for all
  Routing routing_;                // saved
  Tensor counts_, probabilities_;  // kept
  Tensor dweights_, dlogits_;      // scratch
};

}  // namespace eagerpipe
