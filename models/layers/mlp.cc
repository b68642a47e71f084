#include "absl/strings/str_cat.h"
#include "models/layers/residual_layer.h"

namespace eagerpipe {
namespace {

// Nothing for an MLP without a gate.
std::optional<GateActivation> GateOf(const MlpSpec& spec) {
  switch (spec.activation) {
    case MlpActivation::kSwiGlu:
      return GateActivation::kSilu;
    case MlpActivation::kGeGlu:
      return GateActivation::kGelu;
    case MlpActivation::kGelu:
      break;
  }
  return std::nullopt;
}

ProjectionRoles RolesOf(const MlpSpec& spec) { return {GateOf(spec) ? "gate_up" : "up", "down"}; }

class MlpLayer final : public ResidualLayer {
 public:
  MlpLayer(const MlpSpec& spec, const ModelContext& context, int layer)
      : ResidualLayer(spec.residual, RolesOf(spec), context, layer), gate_(GateOf(spec)) {}

 private:
  bool BackwardReadsMixed() const override { return false; }

  void MixerForward(const Pass& pass, Tensor up, const Operand& out) override {
    gate_ ? pass.ops.Glu(out, up, *gate_) : pass.ops.Gelu(out, up);
  }

  void MixerBackward(const Pass& pass, const Operand& up, Tensor /*plain*/, Tensor /*out*/,
                     Tensor dout) override {
    if (!gate_) return pass.ops.GeluBackward(up, dout, in_bias_grad(), pass.accumulate);
    if (in_bias_grad().empty()) return pass.ops.GluBackward(up, dout, *gate_);
    pass.ops.GluBackward(up.plain, dout, *gate_);  // the bias needs the gradient before it is quantised
    pass.ops.SumRows(in_bias_grad(), up.plain, pass.accumulate);
    pass.ops.Quantize(up);
  }

  std::optional<GateActivation> gate_;
};

}  // namespace

LayerTraits DeclareTraits(const MlpSpec& spec, const ModelConfig& /*config*/) {
  LayerTraits traits = ResidualTraits(spec.residual, "mlp", RolesOf(spec));
  traits.sharded_extents = {{"columns of the MLP", spec.width}};
  traits.matmul_widths = {{"the MLP's size", spec.width}};
  traits.mixer_quantizes = true;
  return traits;
}

Fields DeclareFields(const MlpSpec& spec, const ModelConfig& /*config*/) {
  const auto& [residual, width, activation] = spec;
  Fields fields = ResidualFields(residual, "mlp");
  fields.emplace_back("ffn", absl::StrCat(width));
  fields.emplace_back("activation", activation == MlpActivation::kSwiGlu ? "silu" : "gelu");
  fields.emplace_back("gated", GateOf(spec) ? "1" : "0");
  return fields;
}

void DeclareParameters(const MlpSpec& spec, const ModelConfig& config, ParameterList& list) {
  const ProjectionRoles roles = RolesOf(spec);
  list.AddNorm("norm", spec.residual.pre_norm);
  list.AddLinear(roles.in, spec.residual.in, config.hidden,
                 std::vector<int64_t>(GateOf(spec) ? 2 : 1, spec.width), ShardDim::kRows);
  list.AddLinear(roles.out, spec.residual.out, spec.width, {config.hidden}, ShardDim::kColumns);
  list.AddNorm("post_norm", spec.residual.post_norm);
}

LayerWork DeclareWork(const MlpSpec& spec, const WorkInputs& inputs) {
  const int up = (GateOf(spec) ? 2 : 1) * spec.width;
  const auto tokens = static_cast<double>(inputs.shape.tokens());
  return ResidualWork(spec.residual, RolesOf(spec), inputs, up, spec.width,
                      {.forward = {.moved_elements = tokens * (up + spec.width)},
                       .input_grad = {.moved_elements = tokens * (2 * up + spec.width)},
                       .sizes = absl::StrCat("MLP ", up)});
}

std::unique_ptr<Layer> BuildLayer(const MlpSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<MlpLayer>(spec, context, layer);
}

}  // namespace eagerpipe
