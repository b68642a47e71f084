#include "models/layers/norm.h"

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

const char* NameOfNorm(NormKind kind) {
  switch (kind) {
    case NormKind::kAbsent:
      break;
    case NormKind::kRms:
      return "rms";
    case NormKind::kZeroCentredRms:
      return "zero-centred-rms";
    case NormKind::kLayerNorm:
      return "layer-norm";
  }
  return "none";
}

}  // namespace

void AddNormFields(const std::string& key, const NormSpec& norm, Fields& fields) {
  const auto& [kind, epsilon, module] = norm;
  fields.emplace_back(key, NameOfNorm(kind));
  if (norm.exists()) fields.emplace_back("epsilon", absl::StrFormat("%.9g", epsilon));
}

Norm::Norm(const NormSpec& spec, const ModelContext& context, int layer, const std::string& role)
    : spec_(spec),
      weight_(context.parameters.Get(layer, role)),
      bias_(context.parameters.Get(layer, role + ".bias")),
      tp_(context.tp) {}

NormTensors Norm::Tensors(Tensor x, Tensor statistics) const {
  return {x, weight_.weight, bias_.weight, statistics, WeightOffset(spec_.kind)};
}

void Norm::Forward(const Pass& pass, Tensor y, Tensor x, Tensor statistics, Tensor residual) const {
  if (exists()) return pass.ops.Norm(y, Tensors(x, statistics), static_cast<float>(spec_.epsilon), residual);
  pass.stream.Copy(y, x);
  if (!residual.empty()) pass.ops.Add(y, residual);
}

void Norm::Backward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy, Tensor residual,
                    Tensor residual_sums) const {
  if (exists()) {
    return pass.ops.NormBackward(
        Tensors(x, statistics), {dy, residual, dx, weight_.grad, bias_.grad, residual_sums, pass.accumulate});
  }
  Forward(pass, dx, dy, statistics, residual);
  if (!residual_sums.empty()) pass.ops.SumRows(residual_sums, residual, pass.accumulate);
}

void Norm::ForwardAndGather(const Pass& pass, Tensor y, Tensor x, Tensor statistics) const {
  Forward(pass, y.Part(tp_), x, statistics);
  pass.Show(HookPoint::kNormOutput, y.Part(tp_));
  if (pass.group != nullptr) pass.group->AllGather(y, y.Part(tp_));
}

void Norm::ReduceAndBackward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy,
                             Tensor residual, Tensor residual_sums) const {
  if (pass.group != nullptr) pass.group->ReduceScatter(dy.Part(tp_), dy);
  pass.ShowGradient(HookPoint::kNormOutput, dy.Part(tp_));
  Backward(pass, dx, x, statistics, dy.Part(tp_), residual, residual_sums);
}

}  // namespace eagerpipe
