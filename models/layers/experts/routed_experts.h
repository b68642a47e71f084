#pragma once

#include "models/layers/parameter_list.h"
#include "models/layers/residual_layer.h"

namespace eagerpipe {

// All the routed experts of a layer, as two weights that stack theirs. Tensor parallelism cuts each expert as
// it cuts an MLP. A choice's weight goes onto the activation between the two matmuls, so that the experts'
// outputs need not be saved; their inputs are not saved either, but gathered again for W.
class RoutedExperts {
 public:
  static constexpr const char *kGateUp = "experts.gate_up", *kDown = "experts.down";

  static void DeclareParameters(const MoeSpec& spec, int hidden, ParameterList& list);
  static LayerWork DeclareWork(const MoeSpec& spec, const WorkInputs& inputs);

  RoutedExperts(const MoeSpec& spec, const ModelContext& context, int layer);

  Branch::Reads reads() const {
    return {.input_in_w = !gate_up_.grad.empty(), .output_grad_in_w = !down_.grad.empty()};
  }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);

  // As in `Branch`.
  void Forward(const Pass& pass, const Routing& routing, Tensor out, Tensor in, Tensor residual) const;
  void BackwardWeight(const Pass& pass, const Routing& routing, Tensor in, Tensor dout) const;

  // I has two halves. The first writes the gradient of the routing's weights, and the second din = its term +
  // `addend`.
  void BackwardToActivation(const Pass& pass, const Routing& routing, Tensor dweights, Tensor dout) const;
  void BackwardToInput(const Pass& pass, Tensor din, Tensor addend) const;

 private:
  int64_t choices() const { return context_.shape.tokens() * shape_.top_k; }
  ExpertRows Sorted(const Pass& pass) const {
    return {pass.Saved(sorted_.rows), pass.Saved(sorted_.offsets, 1)};
  }
  Tensor Activations(const Pass& pass) const;
  // Each choice's row of `tokens`, in `permuted_`.
  Tensor Permuted(const Pass& pass, const ExpertRows& sorted, Tensor tokens) const;

  ModelContext context_;
  RouterShape shape_;
  GateActivation activation_;
  const Parameter &gate_up_, &down_;
  int weight_group_;
  ExpertRows sorted_;               // saved
  Tensor projected_, activations_;  // saved: a row for each choice; the second only if `down_` trains
  Tensor permuted_, dactivations_;  // scratch
  ExpertRows merged_;               // scratch, for a W of several micro-batches
  Tensor merged_values_;            // likewise
};

}  // namespace eagerpipe
