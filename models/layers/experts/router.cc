#include "models/layers/experts/router.h"

namespace eagerpipe {

void Router::DeclareParameters(const RouterSpec& spec, const std::string& role, int hidden,
                               ParameterList& list) {
  const int experts = spec.shape.experts;
  constexpr int kAlignedRows = 8;  // for the matmuls
  list.AddMatrix(role, hidden, {list.WeightOf(spec.module, experts)}).row_multiple = kAlignedRows;
  if (!spec.bias.empty())
    list.AddVector(role + ".bias", 0, {list.TensorNamed(spec.bias, experts)}).is_router_bias = true;
}

LayerWork Router::DeclareWork(const RouterShape& shape, const std::string& role, const WorkInputs& inputs) {
  const auto tokens = static_cast<double>(inputs.shape.tokens());
  const double hidden = inputs.config.hidden, flops = 2 * tokens * hidden * shape.experts;
  const Work forward{
      .matmul_flops = flops, .moved_elements = tokens * (hidden + 8 * shape.experts), .small_collectives = 1};
  return {.forward = forward,
          .input_grad = {.matmul_flops = (inputs.tuning.frozen.contains(role) ? 1 : 2) * flops,
                         .moved_elements = tokens * (3 * hidden + 4 * shape.experts)},
          .recompute = forward};
}

Router::Router(const RouterShape& shape, const ModelContext& context, int layer, const std::string& role,
               bool is_balanced)
    : context_(context),
      layer_(layer),
      weight_(context.parameters.Get(layer, role)),
      bias_(context.parameters.Get(layer, role + ".bias")),
      is_balanced_(is_balanced),
      counts_load_(is_balanced && context.tp.index == 0),
      routing_{.shape = shape} {}

void Router::AllocateScratch(Arena& arena) {
  dweights_ = arena.Allocate(DType::kF32, context_.shape.tokens(), routing_.shape.top_k);
  dlogits_ = arena.Allocate(context_.dtype, context_.shape.tokens(), weight_.weight.rows);
}

void Router::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens();
  routing_.scores = arena.Allocate(DType::kF32, rows, weight_.weight.rows);
  routing_.totals = arena.Allocate(DType::kF32, rows, 1);
  routing_.experts = arena.Allocate(DType::kI32, rows, routing_.shape.top_k);
  routing_.weights = arena.Allocate(DType::kF32, rows, routing_.shape.top_k);
}

void Router::AllocateKept(Arena& arena, const KeptSlots& slots) {
  if (!is_balanced_) return;
  counts_ = arena.Allocate(DType::kI32, slots.keys, routing_.shape.experts);
  probabilities_ = arena.Allocate(DType::kF64, slots.keys, routing_.shape.experts);
}

Routing Router::Saved(const Pass& pass) const {
  return {routing_.shape, pass.Saved(routing_.scores), pass.Saved(routing_.totals),
          pass.Saved(routing_.experts), pass.Saved(routing_.weights)};
}

// Each token's logits come from one rank: ranks may have tuned their matmuls differently, and must choose
// alike.
void Router::Forward(const Pass& pass, Tensor in) const {
  const Routing routing = Saved(pass);
  const Tensor own_logits = routing.scores.Part(context_.tp);
  pass.ops.Matmul(own_logits, in.Part(context_.tp), weight_.weight, {.transpose_b = true});
  if (is_balanced_ && pass.hook != nullptr) pass.hook->SeeRouterLogits(own_logits, routing.shape.experts);
  if (context_.is_tensor_parallel()) pass.group->AllGather(routing.scores, own_logits);
  pass.ops.Route(routing, bias_.weight);
  if (!counts_load_ || pass.data.loss_only || pass.is_recompute) return;
  const bool is_last = pass.slice == context_.shape.slices - 1;
  pass.ops.CountLoad(LoadOf(pass), routing, /*accumulate=*/pass.slice > 0,
                     is_last ? context_.expert_loads[layer_] : Tensor());
}

void Router::Backward(const Pass& pass, Tensor in) const {
  pass.ops.RouteBackward(
      Saved(pass),
      {dlogits_, dweights_, counts_load_ ? static_cast<float>(context_.aux_loss_scale) : 0, LoadOf(pass)});
  if (!trains()) return;
  pass.ops.Matmul(weight_.grad, dlogits_, in,
                  {.transpose_a = true, .addend = pass.accumulate ? weight_.grad : Tensor()});
}

void Router::AddInputGrad(const Pass& pass, Tensor din) const {
  pass.ops.Matmul(din, dlogits_, weight_.weight, {.addend = din});
}

}  // namespace eagerpipe
