#include "runtime/monitor/catalogue.h"

#include <nlohmann/json.hpp>

#include "runtime/profile/output_folder.h"

namespace eagerpipe::monitor {
namespace {

std::string ParentOf(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace

Catalogue::Catalogue(const RunSpec& spec, const std::vector<ParameterSpec>& table)
    : layers_(spec.model.layers()) {
  for (const ParameterSpec& parameter : table) {
    if (!parameter.is_vector && layers_[parameter.layer].subject == kNone)
      AddLayer(spec, parameter.layer, parameter);
  }
  for (const ParameterSpec& parameter : table) {
    if (parameter.layer > 0) AddInnerModule(spec, parameter);
    AddParameter(parameter);
  }
}

int Catalogue::Add(Subject subject) {
  subjects_.push_back(std::move(subject));
  return static_cast<int>(subjects_.size()) - 1;
}

void Catalogue::AddActivation(const RunSpec& spec, int layer, Spot spot, std::string name, int64_t width) {
  const LayerKind kind = KindOfLayer(spec.model, layer);
  layers_[layer].activations[static_cast<int>(spot)] =
      Add({.name = std::move(name),
           .layer = layer,
           .shape = {spec.micro_batch_size, spec.seq, width},
           .has_value = IsWritten(kind, spot, /*is_gradient=*/false, spec.fp8),
           .has_gradient = IsWritten(kind, spot, /*is_gradient=*/true, spec.fp8)});
}

void Catalogue::AddLayer(const RunSpec& spec, int layer, const ParameterSpec& first_matrix) {
  const bool is_head = KindOfLayer(spec.model, layer) == LayerKind::kHead;
  const std::string name = ParentOf(first_matrix.name), hf_matrix = ParentOf(first_matrix.parts[0].name);
  layers_[layer].subject = Add({name, layer});
  if (layer > 0) AddActivation(spec, layer, Spot::kInput, name + ".input", spec.model.hidden);
  if (!is_head) AddActivation(spec, layer, Spot::kOutput, name + ".output", spec.model.hidden);
  Module module{{name}, Activation(layer, Spot::kInput), Activation(layer, Spot::kOutput)};
  if (!is_head) module.names.push_back(layer == 0 ? hf_matrix : ParentOf(hf_matrix));
  modules_.push_back(std::move(module));
}

// A layer's last product adds the residual as it writes, so its own output exists only in the head.
void Catalogue::AddInnerModule(const RunSpec& spec, const ParameterSpec& parameter) {
  const int layer = parameter.layer;
  Module module{.names = {parameter.name}, .is_inside_a_layer = true};
  if (parameter.role == Role::kNorm) {
    AddActivation(spec, layer, Spot::kNormed, parameter.name + ".output", parameter.cols);
    module.input = Activation(layer, Spot::kInput);
    module.output = Activation(layer, Spot::kNormed);
  } else if (parameter.is_vector) {
    return;
  } else if (Activation(layer, Spot::kWide) == kNone) {
    AddActivation(spec, layer, Spot::kWide, parameter.name + ".output", parameter.rows);
    module.input = Activation(layer, Spot::kNormed);
    module.output = Activation(layer, Spot::kWide);
  } else {
    AddActivation(spec, layer, Spot::kCore, parameter.name + ".input", parameter.cols);
    module.input = Activation(layer, Spot::kCore);
  }
  for (const HfPart& part : parameter.parts) module.names.push_back(ParentOf(part.name));
  modules_.push_back(std::move(module));
}

void Catalogue::AddParameter(const ParameterSpec& parameter) {
  std::vector<int>& parts = parts_.emplace_back();
  Block block{.cols = WholeOf(parameter).cols};
  for (const HfPart& part : parameter.parts) {
    block.first_row += std::exchange(block.rows, part.rows);
    parts.push_back(Add({part.name, parameter.layer, HfShape(parameter, part), block}));
    Module module{.names = {parameter.name, part.name}, .parameters = {parts.back()}};
    if (parameter.is_tied_copy) module.parameters.push_back(parts_[0][0]);
    modules_.push_back(std::move(module));
  }
}

std::string Catalogue::Listing() const {
  nlohmann::ordered_json listing;
  for (const Module& module : modules_) {
    nlohmann::ordered_json& entry = listing.emplace_back();
    entry["names"] = module.names;
    for (const auto& [side, index] :
         {std::pair("input", module.input),
          {"output", module.output},
          {"parameter", module.parameters.empty() ? kNone : module.parameters[0]}}) {
      if (index != kNone) entry[side] = {{"name", subjects_[index].name}, {"shape", subjects_[index].shape}};
    }
  }
  return JsonText(listing, 2);
}

}  // namespace eagerpipe::monitor
