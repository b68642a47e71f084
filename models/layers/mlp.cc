#include "models/layers/mlp.h"

#include "absl/strings/str_cat.h"

namespace eagerpipe {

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

ProjectionRoles MlpBranch::RolesOf(const MlpSpec& spec, const std::string& prefix) {
  return {prefix + (GateOf(spec) ? "gate_up" : "up"), prefix + "down"};
}

void MlpBranch::DeclareParameters(const MlpSpec& spec, const std::string& prefix, int hidden,
                                  ParameterList& list) {
  const ProjectionRoles roles = RolesOf(spec, prefix);
  list.AddLinear(roles.in, spec.residual.in, hidden, std::vector<int64_t>(GateOf(spec) ? 2 : 1, spec.width),
                 ShardDim::kRows);
  list.AddLinear(roles.out, spec.residual.out, spec.width, {hidden}, ShardDim::kColumns);
}

LayerWork MlpBranch::DeclareWork(const MlpSpec& spec, const std::string& prefix, const WorkInputs& inputs) {
  const int up = (GateOf(spec) ? 2 : 1) * spec.width;
  const auto tokens = static_cast<double>(inputs.shape.tokens());
  return ProjectionsWork(RolesOf(spec, prefix), inputs, up, spec.width,
                         {.forward = {.moved_elements = tokens * (up + spec.width)},
                          .input_grad = {.moved_elements = tokens * (2 * up + spec.width)},
                          .sizes = absl::StrCat("MLP ", up)});
}

void MlpBranch::MixerForward(const Pass& pass, Tensor up, const Operand& out) {
  gate_ ? pass.ops.Glu(out, up, *gate_) : pass.ops.Gelu(out, up);
}

void MlpBranch::MixerBackward(const Pass& pass, const Operand& up, Tensor /*plain*/, Tensor /*out*/,
                              Tensor dout) {
  if (!gate_) return pass.ops.GeluBackward(up, dout, in_bias_grad(), pass.accumulate);
  if (in_bias_grad().empty()) return pass.ops.GluBackward(up, dout, *gate_);
  pass.ops.GluBackward(up.plain, dout, *gate_);  // the bias needs the gradient before it is quantised
  pass.ops.SumRows(in_bias_grad(), up.plain, pass.accumulate);
  pass.ops.Quantize(up);
}

LayerTraits DeclareTraits(const MlpSpec& spec, const ModelConfig& /*config*/) {
  LayerTraits traits = ResidualTraits(spec.residual, "mlp", MlpBranch::RolesOf(spec));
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
  list.AddNorm("norm", spec.residual.pre_norm);
  MlpBranch::DeclareParameters(spec, "", config.hidden, list);
  list.AddNorm("post_norm", spec.residual.post_norm);
}

LayerWork DeclareWork(const MlpSpec& spec, const WorkInputs& inputs) {
  return ResidualWork(spec.residual, inputs, MlpBranch::DeclareWork(spec, "", inputs));
}

std::unique_ptr<Layer> BuildLayer(const MlpSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<ResidualLayer>(spec.residual, context, layer,
                                         std::make_unique<MlpBranch>(spec, "", context, layer));
}

}  // namespace eagerpipe
