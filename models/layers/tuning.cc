#include "models/layers/tuning.h"

#include <xxhash.h>

#include <algorithm>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "models/params/names.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// By parameter, then part.
using Marks = std::vector<std::vector<bool>>;

// The parts that any of `names` fits, whole or as their last words. With `for_lora`, only of matrices that
// can be adapted.
absl::StatusOr<Marks> MarkParts(const std::vector<ParameterSpec>& table,
                                const std::vector<std::string>& names, bool for_lora) {
  Marks marks;
  std::vector<std::string> known;
  std::vector<std::pair<size_t, size_t>> parts;
  for (size_t index = 0; index < table.size(); ++index) {
    const ParameterSpec& spec = table[index];
    marks.emplace_back(spec.parts.size());
    for (size_t part = 0; part < spec.parts.size() && (!for_lora || CanBeAdapted(spec)); ++part) {
      parts.emplace_back(index, part);
      const std::string module = ParentOf(spec.parts[part].name);
      known.insert(known.end(), {spec.name, module, module.substr(module.rfind('.') + 1)});
    }
  }
  for (const std::string& name : names) {
    const NamePattern whole(name), ending("*." + name);
    bool found = false;
    for (const auto& [index, part] : parts) {
      const std::vector<std::string> its = {table[index].name, table[index].parts[part].name};
      if (whole.Covers(its) || ending.Covers(its)) marks[index][part] = found = true;
    }
    if (!found && for_lora && MarkParts(table, {name}, /*for_lora=*/false).ok())
      return Invalid(
          "'%s' cannot have an adapter: norms, the embedding, the head, routers and routed experts take none",
          name);
    if (!found)
      return Invalid("'%s' names %s; the nearest are %s", name,
                     for_lora ? "no matrix of this model's blocks" : "nothing in this model",
                     NearestNames(name, known));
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
      constexpr size_t kShown = 3;
      std::string names =
          absl::StrJoin(std::span(spec.parts).first(std::min(kShown, spec.parts.size())), ", ",
                        [](std::string* out, const HfPart& part) { *out += part.name; });
      if (spec.parts.size() > kShown) absl::StrAppend(&names, " and ", spec.parts.size() - kShown, " more");
      return Invalid("--freeze: %s are one parameter here, %s; freeze all of them or none", names, spec.name);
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
  const absl::StatusOr<Marks> targeted = MarkParts(table, targets, /*for_lora=*/true);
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
  const absl::StatusOr<Marks> frozen = MarkParts(table, tuning.frozen, /*for_lora=*/false);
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
  int tensors = 0;
  for (const ParameterSpec& spec : ParameterTable(model)) {
    for (const HfPart& part : spec.parts) absl::StrAppend(&trained, spec.trains ? part.name : "", " ");
    if (spec.trains && !spec.alias_of) tensors += static_cast<int>(spec.parts.size());
  }
  const uint32_t checksum = XXH32(trained.data(), trained.size(), 0);
  const Tuning& tuning = model.tuning;
  if (tuning.lora_rank == 0)
    return absl::StrFormat("%d tensors (their names' checksum is %08x)", tensors, checksum);
  return absl::StrFormat("LoRA of rank %d and scale %.9g on %d matrices (their names' checksum is %08x)",
                         tuning.lora_rank, tuning.lora_scale(), tensors / 2, checksum);
}

}  // namespace eagerpipe
