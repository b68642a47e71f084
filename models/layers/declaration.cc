#include "models/layers/declaration.h"

#include "absl/strings/str_cat.h"
#include "models/layers/parameter_list.h"

namespace eagerpipe {

LayerTraits TraitsOf(const ModelConfig& config, const LayerSpec& spec) {
  return std::visit([&](const auto& typed) { return DeclareTraits(typed, config); }, spec);
}

Fields FieldsOf(const ModelConfig& config, const LayerSpec& spec) {
  return std::visit([&](const auto& typed) { return DeclareFields(typed, config); }, spec);
}

std::string NameOfLayer(const ModelConfig& config, int layer) {
  const LayerTraits traits = TraitsOf(config, config.SpecOf(layer));
  return traits.is_in_block ? absl::StrCat("blocks.", BlockOfLayer(layer), ".", traits.kind) : traits.kind;
}

void AppendParameters(const ModelConfig& config, int layer, std::vector<ParameterSpec>& table) {
  ParameterList list(config, layer, table);
  std::visit([&](const auto& typed) { DeclareParameters(typed, config, list); }, config.SpecOf(layer));
}

std::unique_ptr<Layer> CreateLayer(const ModelContext& context, int layer) {
  return std::visit([&](const auto& typed) { return BuildLayer(typed, context, layer); },
                    context.config.SpecOf(layer));
}

Work& Work::operator+=(const Work& other) {
  matmul_flops += other.matmul_flops;
  attention_flops += other.attention_flops;
  moved_elements += other.moved_elements;
  collectives += other.collectives;
  small_collectives += other.small_collectives;
  grouped_flops += other.grouped_flops;
  expert_weights += other.expert_weights;
  permuted_elements += other.permuted_elements;
  return *this;
}

LayerWork WorkOfLayer(const ModelConfig& config, const MicroBatchShape& shape, int layer) {
  const WorkInputs inputs{config, config.TuningOf(layer), shape};
  LayerWork work =
      std::visit([&](const auto& typed) { return DeclareWork(typed, inputs); }, config.SpecOf(layer));
  if (!inputs.tuning.runs_backward()) work.recompute = work.input_grad = work.weight_grad = {};
  return work;
}

double TrainingFlopsPerToken(const ModelConfig& config, int seq) {
  double flops = 0;
  for (int layer = 0; layer < config.layers(); ++layer) {
    const LayerWork work = WorkOfLayer(config, {1, seq}, layer);
    for (const Work& pass : {work.forward, work.input_grad, work.weight_grad})
      flops += pass.matmul_flops + pass.grouped_flops + pass.attention_flops;
  }
  return flops / seq;
}

}  // namespace eagerpipe
