#include "models/layers/tuning.h"

#include <xxhash.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "models/params/names.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// By parameter, then part.
using Marks = std::vector<std::vector<bool>>;

// The parts that any of `names` fits, among the parameters that `may_be_named`. With `by_ending`, a name also
// fits a module that ends in it.
absl::StatusOr<Marks> MarkParts(const std::vector<ParameterSpec>& table,
                                const std::vector<std::string>& names,
                                bool (*may_be_named)(const ParameterSpec&), bool by_ending) {
  Marks marks;
  for (const ParameterSpec& spec : table) marks.emplace_back(spec.parts.size());
  for (const std::string& name : names) {
    const NamePattern pattern(name), ending("*." + name);
    std::vector<std::string> known;
    bool found = false;
    for (size_t index = 0; index < table.size(); ++index) {
      const ParameterSpec& spec = table[index];
      for (size_t part = 0; part < spec.parts.size() && may_be_named(spec); ++part) {
        const std::string module = ParentOf(spec.parts[part].name);
        known.insert(known.end(), {spec.name, module});
        if (by_ending) known.push_back(module.substr(module.rfind('.') + 1));
        if (pattern.Covers({spec.name, spec.parts[part].name}) ||
            (by_ending && ending.Names({spec.name, module})))
          marks[index][part] = found = true;
      }
    }
    if (!found)
      return Invalid("'%s' names %s; the nearest are %s", name,
                     by_ending ? "no matrix of this model's blocks" : "nothing in this model",
                     NearestNames(name, std::move(known)));
  }
  return marks;
}

bool IsAny(const std::vector<bool>& marks) {
  return std::find(marks.begin(), marks.end(), true) != marks.end();
}

absl::Status MarkFrozen(const std::vector<ParameterSpec>& table, const Marks& frozen,
                        std::vector<LayerTuning>& layers) {
  for (size_t index = 0; index < table.size(); ++index) {
    const ParameterSpec& spec = table[index];
    if (!IsAny(frozen[index])) continue;
    if (std::find(frozen[index].begin(), frozen[index].end(), false) != frozen[index].end()) {
      return Invalid(
          "--freeze: %s are one parameter here, %s; freeze all of them or none",
          absl::StrJoin(spec.parts, ", ", [](std::string* out, const HfPart& part) { *out += part.name; }),
          spec.name);
    }
    const size_t weight = spec.alias_of.value_or(index);  // either name of a tied weight freezes it
    for (size_t other = 0; other < table.size(); ++other) {
      if (other == weight || table[other].alias_of == static_cast<int>(weight))
        layers[table[other].layer].frozen.insert(table[other].role);
    }
  }
  for (const ParameterSpec& spec : table)
    layers[spec.layer].trains |= !layers[spec.layer].frozen.contains(spec.role);
  return absl::OkStatus();
}

absl::Status MarkAdapted(const std::vector<ParameterSpec>& table, std::vector<std::string> targets,
                         const Marks& frozen, std::vector<LayerTuning>& layers) {
  if (targets.empty()) targets = {"*"};
  std::ranges::replace_if(
      targets, [](const std::string& name) { return absl::EqualsIgnoreCase(name, "all-linear"); }, "*");
  const absl::StatusOr<Marks> targeted = MarkParts(table, targets, CanBeAdapted, /*by_ending=*/true);
  EP_RETURN_IF_ERROR(WithContext("--lora-targets", targeted.status()));
  for (size_t index = 0; index < table.size(); ++index) {
    LayerTuning& layer = layers[table[index].layer];
    layer.frozen.insert(table[index].role);
    for (int part = 0; part < std::ssize(table[index].parts); ++part) {
      if (!(*targeted)[index][part] || frozen[index][part]) continue;
      layer.adapted[table[index].role].push_back(part);
      layer.trains = true;
    }
  }
  return absl::OkStatus();
}

ModelConfig WithLayerTunings(const ModelConfig& model, const Tuning& tuning,
                             const std::vector<LayerTuning>& layers) {
  ModelConfig tuned = model;
  tuned.tuning = tuning;
  tuned.specs.clear();
  tuned.tunings.clear();
  tuned.spec_of_layer.clear();
  for (int layer = 0; layer < model.layers(); ++layer) tuned.AddLayer(model.SpecOf(layer), layers[layer]);
  return tuned;
}

}  // namespace

ModelConfig Untuned(const ModelConfig& model) {
  return WithLayerTunings(model, {}, std::vector<LayerTuning>(model.layers()));
}

absl::StatusOr<ModelConfig> Tuned(const ModelConfig& model, const Tuning& tuning) {
  const ModelConfig whole = Untuned(model);
  if (!tuning.is_partial()) return whole;
  const std::vector<ParameterSpec> table = ParameterTable(whole);
  const absl::StatusOr<Marks> frozen =
      MarkParts(table, tuning.frozen, [](const ParameterSpec&) { return true; }, /*by_ending=*/false);
  EP_RETURN_IF_ERROR(WithContext("--freeze", frozen.status()));
  std::vector<LayerTuning> layers(model.layers(), {.trains = false});
  EP_RETURN_IF_ERROR(tuning.lora_rank > 0 ? MarkAdapted(table, tuning.lora_targets, *frozen, layers)
                                          : MarkFrozen(table, *frozen, layers));
  bool earlier_trains = false;
  for (LayerTuning& layer : layers)
    layer.needs_input_grad = std::exchange(earlier_trains, earlier_trains || layer.trains);
  if (!earlier_trains)
    return Invalid("--freeze leaves nothing to train; `eagerpipe eval` runs a model without training it");
  return WithLayerTunings(model, tuning, layers);
}

std::string DescribeTuning(const ModelConfig& model) {
  if (!model.tuning.is_partial()) return "all parameters";
  std::string trained;
  for (const ParameterSpec& spec : ParameterTable(model)) {
    for (const HfPart& part : spec.parts) absl::StrAppend(&trained, spec.trains ? part.name : "", " ");
  }
  const std::string which = absl::StrFormat("set #%08x", XXH32(trained.data(), trained.size(), 0));
  const Tuning& tuning = model.tuning;
  if (tuning.lora_rank == 0) return "the parameters of " + which;
  return absl::StrFormat("LoRA of rank %d and scale %.9g on the matrices of %s", tuning.lora_rank,
                         tuning.lora_scale(), which);
}

}  // namespace eagerpipe
