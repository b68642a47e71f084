#include "models/layers/experts/routed_experts.h"

#include "absl/strings/str_format.h"
#include "models/layers/mlp.h"

namespace eagerpipe {

void RoutedExperts::DeclareParameters(const MoeSpec& spec, int hidden, ParameterList& list) {
  const int experts = spec.router.shape.experts, width = spec.expert.width;
  list.AddExperts(kGateUp, spec.expert.residual.in, experts, hidden, {width, width}, ShardDim::kRows);
  list.AddExperts(kDown, spec.expert.residual.out, experts, width, {hidden}, ShardDim::kColumns);
}

LayerWork RoutedExperts::DeclareWork(const MoeSpec& spec, const WorkInputs& inputs) {
  const RouterShape& router = spec.router.shape;
  const double choices = static_cast<double>(inputs.shape.tokens()) * router.top_k;
  const double hidden = inputs.config.hidden, width = spec.expert.width;
  // With the permutation that goes with it, which is as large on every tensor-parallel rank.
  const auto matmul = [&](double widths) {
    return Work{.grouped_flops = 2 * choices * hidden * widths * width,
                .expert_weights = router.experts * hidden * widths * width,
                .permuted_elements = choices * hidden * (1 + 1.0 / router.top_k)};
  };
  LayerWork work{
      .forward = matmul(2),
      .input_grad = matmul(1),
      .sizes = absl::StrFormat("%d of %d experts of %d", router.top_k, router.experts, spec.expert.width)};
  work.recompute = work.forward += {.moved_elements = 3 * choices * width};
  work.forward += matmul(1);
  work.input_grad += {.moved_elements = 5 * choices * width};
  if (ReachesPreNorm(inputs.tuning)) work.input_grad += matmul(2);
  if (!inputs.tuning.frozen.contains(kGateUp)) work.weight_grad += matmul(2);
  if (!inputs.tuning.frozen.contains(kDown)) work.weight_grad += matmul(1);
  return work;
}

ExpertsProblem ExpertsProblemOf(const MoeSpec& spec, const WorkInputs& inputs, DType dtype, int tp_size) {
  const std::set<std::string>& frozen = inputs.tuning.frozen;
  return {
      .experts = spec.router.shape.experts,
      .hidden = inputs.config.hidden,
      .width = spec.expert.width / tp_size,
      .rows = inputs.shape.tokens() * spec.router.shape.top_k,
      .dtype = dtype,
      .has_weight_grad = !frozen.contains(RoutedExperts::kGateUp) || !frozen.contains(RoutedExperts::kDown)};
}

RoutedExperts::RoutedExperts(const MoeSpec& spec, const ModelContext& context, int layer)
    : context_(context),
      shape_(spec.router.shape),
      activation_(GateOf(spec.expert).value()),
      gate_up_(context.parameters.Get(layer, kGateUp)),
      down_(context.parameters.Get(layer, kDown)),
      weight_group_(gate_up_.grad.empty() && down_.grad.empty() ? 1 : context.weight_group) {}

void RoutedExperts::AllocateScratch(Arena& arena) {
  permuted_ = arena.Allocate(context_.dtype, weight_group_ * choices(), context_.config.hidden);
  dactivations_ = arena.Allocate(context_.dtype, choices(), down_.weight.cols);
  if (weight_group_ == 1) return;
  merged_ = {arena.Allocate(DType::kI32, weight_group_ * context_.shape.tokens(), shape_.top_k),
             arena.Allocate(DType::kI32, 1, shape_.experts + 1)};
  merged_values_ = arena.Allocate(context_.dtype, permuted_.rows, 2 * down_.weight.cols);
}

void RoutedExperts::AllocateSaved(Arena& arena, int slots) {
  sorted_ = {arena.Allocate(DType::kI32, slots * context_.shape.tokens(), shape_.top_k),
             arena.Allocate(DType::kI32, slots, shape_.experts + 1)};
  projected_ = arena.Allocate(context_.dtype, slots * choices(), 2 * down_.weight.cols);
  if (!down_.grad.empty())
    activations_ = arena.Allocate(context_.dtype, slots * choices(), down_.weight.cols);
}

Tensor RoutedExperts::Activations(const Pass& pass) const {
  return down_.grad.empty() ? dactivations_ : pass.Saved(activations_, choices());
}

Tensor RoutedExperts::Permuted(const Pass& pass, const ExpertRows& sorted, Tensor tokens) const {
  const Tensor permuted = permuted_.Rows(0, sorted.rows.size());
  pass.ops.PermuteRows(permuted, sorted.rows, {tokens});
  return permuted;
}

void RoutedExperts::Forward(const Pass& pass, const Routing& routing, Tensor out, Tensor in,
                            Tensor residual) const {
  const ExpertRows sorted = Sorted(pass);
  const Tensor projected = pass.Saved(projected_, choices());
  pass.ops.SortChoices(sorted, routing.experts);
  const Tensor permuted = Permuted(pass, sorted, in);
  pass.ops.GroupedMatmul({GroupedPass::kForward, projected, permuted, gate_up_.weight, sorted.offsets});
  pass.ops.WeightedGlu(Activations(pass), projected, {routing.weights, sorted.rows}, activation_);
  if (out.empty()) return;
  pass.ops.GroupedMatmul({GroupedPass::kForward, permuted, Activations(pass), down_.weight, sorted.offsets});
  pass.ops.CombineRows(out, permuted, sorted.rows, residual);
}

void RoutedExperts::BackwardToActivation(const Pass& pass, const Routing& routing, Tensor dweights,
                                         Tensor dout) const {
  const ExpertRows sorted = Sorted(pass);
  pass.ops.GroupedMatmul(
      {GroupedPass::kInputGrad, dactivations_, Permuted(pass, sorted, dout), down_.weight, sorted.offsets});
  pass.ops.WeightedGluBackward(pass.Saved(projected_, choices()), dweights, dactivations_,
                               {routing.weights, sorted.rows}, activation_);
}

void RoutedExperts::BackwardToInput(const Pass& pass, Tensor din, Tensor addend) const {
  const ExpertRows sorted = Sorted(pass);
  const Tensor permuted = permuted_.Rows(0, choices());
  pass.ops.GroupedMatmul({GroupedPass::kInputGrad, permuted, pass.Saved(projected_, choices()),
                          gate_up_.weight, sorted.offsets});
  pass.ops.CombineRows(din, permuted, sorted.rows, addend);
}

// Adding into the FP32 gradients can cost more than all the arithmetic, so the rows of several micro-batches
// are sorted together, and share one matmul.
void RoutedExperts::BackwardWeight(const Pass& pass, const Routing& routing, Tensor in, Tensor dout) const {
  if (gate_up_.grad.empty() && down_.grad.empty()) return;
  ExpertRows sorted = Sorted(pass);
  if (pass.count > 1) {
    sorted = {merged_.rows.Rows(0, routing.experts.rows), merged_.offsets};
    pass.ops.SortChoices(sorted, routing.experts);
  }
  const auto merged = [&](const Tensor& all_slots) {
    const Tensor saved = pass.Saved(all_slots, choices());
    if (pass.count == 1) return saved;
    const Tensor to{merged_values_.data, saved.dtype, saved.rows, saved.cols};
    pass.ops.PermuteRows(to, sorted.rows, {saved, pass.Saved(sorted_.rows), pass.count});
    return to;
  };
  if (!gate_up_.grad.empty()) {
    pass.ops.GroupedMatmul({GroupedPass::kWeightGrad, gate_up_.grad, merged(projected_),
                            Permuted(pass, sorted, in), sorted.offsets, pass.accumulate});
  }
  if (!down_.grad.empty()) {
    pass.ops.GroupedMatmul({GroupedPass::kWeightGrad, down_.grad, Permuted(pass, sorted, dout),
                            merged(activations_), sorted.offsets, pass.accumulate});
  }
}

}  // namespace eagerpipe
