#include <algorithm>
#include <memory>
#include <vector>

#include "absl/strings/str_format.h"
#include "models/layers/experts/routed_experts.h"
#include "models/layers/experts/router.h"
#include "models/layers/mlp.h"

namespace eagerpipe {
namespace {

constexpr const char *kRouter = "router", *kShared = "shared.", *kSharedGate = "shared.gate";

// A shared expert's gate is a router with one expert.
constexpr RouterShape kSharedGateShape{.experts = 1, .top_k = 1, .score = RouterScore::kSigmoid};

class GatedSharedExpert final : public MlpBranch {
 public:
  GatedSharedExpert(const MlpSpec& spec, const Router& gate, const ModelContext& context, int layer)
      : MlpBranch(spec, kShared, context, layer), gate_(gate), activation_(GateOf(spec).value()) {}

 private:
  void MixerForward(const Pass& pass, Tensor gate_up, const Operand& out) override {
    pass.ops.WeightedGlu(out.plain, gate_up, {gate_.Saved(pass).weights}, activation_);
    pass.ops.Quantize(out);
  }

  void MixerBackward(const Pass& pass, const Operand& gate_up, Tensor /*plain*/, Tensor /*out*/,
                     Tensor dout) override {
    pass.ops.WeightedGluBackward(gate_up.plain, gate_.dweights(), dout, {gate_.Saved(pass).weights},
                                 activation_);
    pass.ops.Quantize(gate_up);
  }

  const Router& gate_;
  GateActivation activation_;
};

// The layer's scale goes into the routing's weights.
RouterShape ScaledRouter(const MoeSpec& spec) {
  RouterShape shape = spec.router.shape;
  shape.scale *= static_cast<float>(spec.expert.residual.scale);
  return shape;
}

class MoeBranch final : public Branch {
 public:
  MoeBranch(const MoeSpec& spec, const ModelContext& context, int layer)
      : context_(context), routed_(spec, context, layer) {
    routers_.emplace_back(ScaledRouter(spec), context, layer, kRouter, /*is_balanced=*/true);
    if (!spec.shared_gate.empty()) {
      routers_.emplace_back(kSharedGateShape, context, layer, kSharedGate, /*is_balanced=*/false);
      shared_ = std::make_unique<GatedSharedExpert>(*spec.shared, routers_.back(), context, layer);
    } else if (spec.shared) {
      shared_ = std::make_unique<MlpBranch>(*spec.shared, kShared, context, layer);
    }
  }

  Reads reads() const override {
    const Reads routed = routed_.reads(), shared = shared_ ? shared_->reads() : Reads();
    return {shared.input_in_i || std::ranges::any_of(routers_, &Router::trains),
            routed.input_in_w || shared.input_in_w, routed.output_grad_in_w || shared.output_grad_in_w};
  }

  void AllocateScratch(Arena& arena) override {
    for (Router& router : routers_) router.AllocateScratch(arena);
    routed_.AllocateScratch(arena);
    if (!shared_) return;
    shared_->AllocateScratch(arena);
    shared_term_ = arena.Allocate(context_.dtype, context_.shape.tokens(), context_.config.hidden);
  }

  void AllocateSaved(Arena& arena, int slots) override {
    for (Router& router : routers_) router.AllocateSaved(arena, slots);
    routed_.AllocateSaved(arena, slots);
    if (shared_) shared_->AllocateSaved(arena, slots);
  }

  void AllocateKept(Arena& arena, const KeptSlots& slots) override {
    for (Router& router : routers_) router.AllocateKept(arena, slots);
  }

  void Forward(const Pass& pass, Tensor out, Tensor in, Tensor residual) override {
    for (const Router& router : routers_) router.Forward(pass, in);
    if (shared_) shared_->Forward(pass, out.empty() ? out : shared_term_, in, residual);
    routed_.Forward(pass, routers_[0].Saved(pass), out, in, shared_ ? shared_term_ : residual);
  }

  // All that reads `in` comes before `din` is written.
  void BackwardInput(const Pass& pass, Tensor din, Tensor in, Tensor dout) override {
    if (shared_) shared_->BackwardInput(pass, din.empty() ? din : shared_term_, in, dout);
    routed_.BackwardToActivation(pass, routers_[0].Saved(pass), routers_[0].dweights(), dout);
    for (const Router& router : routers_) router.Backward(pass, in);
    if (din.empty()) return;
    routed_.BackwardToInput(pass, din, shared_term_);
    for (const Router& router : routers_) router.AddInputGrad(pass, din);
  }

  void BackwardWeight(const Pass& pass, Tensor in, Tensor dout) override {
    if (shared_) shared_->BackwardWeight(pass, in, dout);
    routed_.BackwardWeight(pass, routers_[0].Saved(pass), in, dout);
  }

 private:
  ModelContext context_;
  std::vector<Router> routers_;  // the routed experts', and then any gate of the shared one
  RoutedExperts routed_;
  std::unique_ptr<Branch> shared_;
  Tensor shared_term_;  // scratch: of the output, or of the input's gradient
};

void AddWork(const LayerWork& part, LayerWork& work) {
  for (const auto pass :
       {&LayerWork::forward, &LayerWork::input_grad, &LayerWork::weight_grad, &LayerWork::recompute})
    work.*pass += part.*pass;
  if (!part.sizes.empty()) absl::StrAppend(&work.sizes, " and a shared ", part.sizes);
}

}  // namespace

LayerTraits DeclareTraits(const MoeSpec& spec, const ModelConfig& /*config*/) {
  const ProjectionRoles shared = MlpBranch::RolesOf(spec.expert, kShared);
  LayerTraits traits = ResidualTraits(spec.expert.residual, "moe", shared);
  // Behind a gate, the shared expert's activation is weighted already.
  if (!spec.shared_gate.empty())
    std::erase_if(traits.hooked_modules,
                  [&](const HookedModule& module) { return module.role == shared.out; });
  traits.sharded_extents = {{"columns of an expert", spec.expert.width}};
  if (spec.shared) {
    traits.sharded_extents.push_back({"columns of the shared expert", spec.shared->width});
    traits.matmul_widths = {{"the shared expert's size", spec.shared->width}};
  }
  traits.mixer_quantizes = spec.shared_gate.empty();
  traits.router = spec.router.shape;
  traits.router_role = kRouter;
  return traits;
}

Fields DeclareFields(const MoeSpec& spec, const ModelConfig& /*config*/) {
  const auto& [expert, router, shared, shared_gate] = spec;
  const auto& [experts, top_k, score, normalizes, scale, groups, top_groups] = router.shape;
  Fields fields = ResidualFields(expert.residual, "mlp");
  fields.insert(fields.end(), {{"ffn", absl::StrCat(experts, "x", expert.width)},
                               {"activation", expert.activation == MlpActivation::kSwiGlu ? "silu" : "gelu"},
                               {"experts_per_token", absl::StrCat(top_k)},
                               {"router", score == RouterScore::kSoftmax ? "softmax" : "sigmoid"},
                               {"router_normalizes", normalizes ? "1" : "0"},
                               {"router_scale", absl::StrFormat("%.9g", scale)},
                               {"router_groups", absl::StrCat(top_groups, "of", groups)},
                               {"router_bias", router.bias.empty() ? "0" : "1"},
                               {"shared_ffn", shared ? absl::StrCat(shared->width) : "none"},
                               {"shared_gate", shared_gate.empty() ? "0" : "1"}});
  return fields;
}

void DeclareParameters(const MoeSpec& spec, const ModelConfig& config, ParameterList& list) {
  list.AddNorm("norm", spec.expert.residual.pre_norm);
  Router::DeclareParameters(spec.router, kRouter, config.hidden, list);
  RoutedExperts::DeclareParameters(spec, config.hidden, list);
  if (spec.shared) MlpBranch::DeclareParameters(*spec.shared, kShared, config.hidden, list);
  if (!spec.shared_gate.empty())
    Router::DeclareParameters({kSharedGateShape, spec.shared_gate}, kSharedGate, config.hidden, list);
}

LayerWork DeclareWork(const MoeSpec& spec, const WorkInputs& inputs) {
  LayerWork work = RoutedExperts::DeclareWork(spec, inputs);
  AddWork(Router::DeclareWork(spec.router.shape, kRouter, inputs), work);
  if (spec.shared) AddWork(MlpBranch::DeclareWork(*spec.shared, kShared, inputs), work);
  if (!spec.shared_gate.empty()) AddWork(Router::DeclareWork(kSharedGateShape, kSharedGate, inputs), work);
  return ResidualWork(spec.expert.residual, inputs, work);
}

std::unique_ptr<Layer> BuildLayer(const MoeSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<ResidualLayer>(spec.expert.residual, context, layer,
                                         std::make_unique<MoeBranch>(spec, context, layer));
}

}  // namespace eagerpipe
