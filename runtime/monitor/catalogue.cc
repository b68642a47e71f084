#include "runtime/monitor/catalogue.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "models/params/names.h"
#include "runtime/base/json_file.h"

namespace eagerpipe::monitor {
namespace {

// By layer: the innermost module that holds all its matrices. The embedding's is its table of tokens.
std::vector<std::string> HfNamesOfLayers(int layers, const std::vector<ParameterSpec>& table) {
  std::vector<std::string> names(layers);
  for (const ParameterSpec& parameter : table) {
    if (parameter.is_vector) continue;
    const std::string& matrix = parameter.parts[0].name;
    std::string& name = names[parameter.layer];
    if (name.empty()) name = ParentOf(matrix);
    while (parameter.layer > 0 && name != ParentOf(name) && !matrix.starts_with(name + "."))
      name = ParentOf(name);
  }
  return names;
}

}  // namespace

Catalogue::Catalogue(const RunSpec& spec, const std::vector<ParameterSpec>& table)
    : layers_(spec.model.layers()) {
  const std::vector<std::string> hf_names = HfNamesOfLayers(spec.model.layers(), table);
  for (int layer = 0; layer < spec.model.layers(); ++layer) AddLayer(spec, layer, hf_names[layer]);
  for (const ParameterSpec& parameter : table) {
    AddInnerModule(spec, parameter);
    AddParameter(spec, parameter);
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

void Catalogue::AddLayer(const RunSpec& spec, int layer, const std::string& hf_name) {
  const bool is_first = layer == 0, is_last = layer == spec.model.layers() - 1;
  const std::string name = NameOfLayer(spec.model, layer);
  layers_[layer].subject = Add({name, layer});
  if (!is_first) AddActivation(spec, layer, HookPoint::kInput, name + ".input", spec.model.hidden);
  if (!is_last) AddActivation(spec, layer, HookPoint::kOutput, name + ".output", spec.model.hidden);
  Module module{{name}, Activation(layer, HookPoint::kInput), Activation(layer, HookPoint::kOutput)};
  if (!is_last) module.names.push_back(hf_name);
  if (WorkOfLayer(spec.model, {spec.micro_batch_size, spec.seq}, layer).attention.heads > 0) {
    layers_[layer].softmax = Add({name, layer, {spec.seq, spec.seq}});
    module.features = {{Kind::kAttention, SoftmaxOf(layer)}};
  }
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

// What `linear_hook` takes in a Hugging Face tensor: itself, or each expert that it stacks.
std::vector<Feature> Catalogue::AddMatrices(int part, int64_t stacked) {
  if (stacked == 0) return {{Kind::kLinear, part}};
  const Subject all = subjects_[part];
  const int64_t rows = all.region.rows / stacked, cols = all.region.cols;
  std::vector<Feature> matrices;
  for (int64_t expert = 0; expert < stacked; ++expert) {
    matrices.push_back({Kind::kLinear, Add({absl::StrCat(all.name, ".", expert),
                                            all.layer,
                                            {rows, cols},
                                            {all.region.first_row + expert * rows, rows, 0, cols}})});
  }
  return matrices;
}

void Catalogue::AddParameter(const RunSpec& spec, const ParameterSpec& parameter) {
  const int layer = parameter.layer;
  const bool is_router = parameter.role == TraitsOf(spec.model, spec.model.SpecOf(layer)).router_role;
  auto& [parts, features] = parameters_.emplace_back();
  Region region{.cols = WholeOf(parameter).cols};
  for (const HfPart& part : parameter.parts) {
    region.first_row += std::exchange(region.rows, part.rows);
    parts.push_back(Add({part.name, layer, HfShape(parameter, part), region}));
    subjects_.back().has_gradient = !parameter.is_router_bias;
    Module module{.names = {parameter.name, part.name}, .parameters = {parts.back()}};
    if (parameter.alias_of) module.parameters.push_back(PartsOf(*parameter.alias_of)[0]);
    if (!parameter.trains) module.parameters.clear();
    if (!parameter.is_vector) module.features = AddMatrices(parts.back(), part.stacked);
    if (is_router) module.features.push_back({Kind::kRouterWeight, parts.back()});
    features.insert(features.end(), module.features.begin(), module.features.end());
    if (is_router) {
      layers_[layer].softmax =
          Add({parameter.name + ".output", layer, {spec.micro_batch_size, spec.seq, part.rows}});
      module.features.push_back({Kind::kRouterLogits, SoftmaxOf(layer)});
    }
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
    for (const auto& [kind, index] : module.features)
      entry[NamesOf(kind).file].push_back(
          {{"name", subjects_[index].name}, {"shape", subjects_[index].shape}});
  }
  return JsonText(listing, 2);
}

}  // namespace eagerpipe::monitor
