#include "runtime/monitor/catalogue.h"

#include <nlohmann/json.hpp>

#include "models/params/names.h"
#include "runtime/base/json_file.h"

namespace eagerpipe::monitor {

Catalogue::Catalogue(const RunSpec& spec, const std::vector<ParameterSpec>& table)
    : layers_(spec.model.layers()) {
  for (const ParameterSpec& parameter : table) {
    if (!parameter.is_vector && layers_[parameter.layer].subject == kNone)
      AddLayer(spec, parameter.layer, parameter);
  }
  for (const ParameterSpec& parameter : table) {
    AddInnerModule(spec, parameter);
    AddParameter(parameter);
  }
}

int Catalogue::Add(Subject subject) {
  subjects_.push_back(std::move(subject));
  return static_cast<int>(subjects_.size()) - 1;
}

void Catalogue::AddActivation(const RunSpec& spec, int layer, HookPoint point, std::string name,
                              int64_t width) {
  const bool is_quantized = spec.fp8 && TraitsOf(spec.model, spec.model.SpecOf(layer)).mixer_quantizes;
  const LayerTuning& tuning = spec.model.TuningOf(layer);
  const bool is_reached =  // by the backward pass
      tuning.needs_input_grad || (tuning.trains && point != HookPoint::kInput &&
                                  (point != HookPoint::kNormOutput || !tuning.frozen.contains("norm")));
  layers_[layer].activations[static_cast<int>(point)] =
      Add({.name = std::move(name),
           .layer = layer,
           .shape = {spec.micro_batch_size, spec.seq, width},
           .has_value = !is_quantized || point != HookPoint::kOutProjectionInput,
           .has_gradient = is_reached && (!is_quantized || point != HookPoint::kInProjectionOutput)});
}

void Catalogue::AddLayer(const RunSpec& spec, int layer, const ParameterSpec& first_matrix) {
  const bool is_first = layer == 0, is_last = layer == spec.model.layers() - 1;
  const std::string name = NameOfLayer(spec.model, layer), hf_matrix = ParentOf(first_matrix.parts[0].name);
  layers_[layer].subject = Add({name, layer});
  if (!is_first) AddActivation(spec, layer, HookPoint::kInput, name + ".input", spec.model.hidden);
  if (!is_last) AddActivation(spec, layer, HookPoint::kOutput, name + ".output", spec.model.hidden);
  Module module{{name}, Activation(layer, HookPoint::kInput), Activation(layer, HookPoint::kOutput)};
  if (!is_last) module.names.push_back(is_first ? hf_matrix : ParentOf(hf_matrix));
  modules_.push_back(std::move(module));
}

// A tensor between two modules is named after the first that declares it.
void Catalogue::AddInnerModule(const RunSpec& spec, const ParameterSpec& parameter) {
  const int layer = parameter.layer;
  const LayerTraits traits = TraitsOf(spec.model, spec.model.SpecOf(layer));
  const auto hooked = std::ranges::find(traits.hooked_modules, parameter.role, &HookedModule::role);
  if (hooked == traits.hooked_modules.end()) return;
  const auto subject = [&](const std::optional<HookPoint>& point, const char* side, int64_t width) {
    if (point && Activation(layer, *point) == kNone)
      AddActivation(spec, layer, *point, parameter.name + side, width);
    return point ? Activation(layer, *point) : kNone;
  };
  Module module{.names = {parameter.name},
                .input = subject(hooked->input, ".input", parameter.cols),
                .output = subject(hooked->output, ".output", WholeOf(parameter).rows),
                .is_inside_a_layer = true};
  for (const HfPart& part : parameter.parts) module.names.push_back(ParentOf(part.name));
  modules_.push_back(std::move(module));
}

void Catalogue::AddParameter(const ParameterSpec& parameter) {
  std::vector<int>& parts = parts_.emplace_back();
  Region region{.cols = WholeOf(parameter).cols};
  for (const HfPart& part : parameter.parts) {
    region.first_row += std::exchange(region.rows, part.rows);
    parts.push_back(Add({part.name, parameter.layer, HfShape(parameter, part), region}));
    Module module{.names = {parameter.name, part.name}, .parameters = {parts.back()}};
    if (parameter.alias_of) module.parameters.push_back(parts_[*parameter.alias_of][0]);
    if (!parameter.trains) module.parameters.clear();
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
