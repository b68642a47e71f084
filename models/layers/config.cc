#include "models/layers/config.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_join.h"
#include "models/layers/declaration.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Empty if `tp_size` fits.
std::string WhatDoesNotDivide(const ModelConfig& config, int64_t tokens, int tp_size) {
  std::vector<Extent> extents;
  for (const LayerSpec& spec : config.specs)
    std::ranges::copy(TraitsOf(config, spec).sharded_extents, std::back_inserter(extents));
  extents.push_back({"tokens of a micro-batch", tokens});
  for (const auto& [what, size] : extents) {
    if (size % tp_size != 0) return absl::StrFormat("the %d %s", size, what);
  }
  return config.vocabulary < tp_size ? absl::StrFormat("a vocabulary of %d", config.vocabulary) : "";
}

int64_t CountIf(const ModelConfig& config, bool (*counts)(const ParameterSpec&)) {
  int64_t count = 0;
  for (const ParameterSpec& spec : ParameterTable(config))
    count += counts(spec) && !spec.alias_of ? spec.rows * spec.cols : 0;
  return count;
}

}  // namespace

int ModelConfig::FirstLayerWith(int spec) const {
  return static_cast<int>(std::ranges::find(spec_of_layer, spec) - spec_of_layer.begin());
}

void ModelConfig::AddLayer(const LayerSpec& spec, const LayerTuning& what_trains) {
  int index = 0;
  while (index < std::ssize(specs) && (specs[index] != spec || tunings[index] != what_trains)) ++index;
  spec_of_layer.push_back(index);
  if (index < std::ssize(specs)) return;
  specs.push_back(spec);
  tunings.push_back(what_trains);
}

std::vector<ParameterSpec> ParameterTable(const ModelConfig& config) {
  std::vector<ParameterSpec> table;
  for (int layer = 0; layer < config.layers(); ++layer) AppendParameters(config, layer, table);
  return table;
}

int64_t CountParameters(const ModelConfig& config) {
  return CountIf(config, [](const ParameterSpec& spec) { return !spec.adapts && !spec.is_router_bias; });
}

int64_t CountActiveParameters(const ModelConfig& config) {
  int64_t count = CountParameters(config);
  for (const ParameterSpec& spec : ParameterTable(config)) {
    if (!spec.stacks_experts) continue;
    const RouterShape router = RouterOf(config, spec.layer).value();
    count -= spec.rows * spec.cols / router.experts * (router.experts - router.top_k);
  }
  return count;
}

std::optional<RouterShape> RouterOf(const ModelConfig& config, int layer) {
  return TraitsOf(config, config.SpecOf(layer)).router;
}

bool HasExperts(const ModelConfig& config) {
  return std::ranges::any_of(
      config.specs, [&](const LayerSpec& spec) { return TraitsOf(config, spec).router.has_value(); });
}

int64_t CountTrainedParameters(const ModelConfig& config) {
  return CountIf(config, [](const ParameterSpec& spec) { return spec.trains && !spec.is_router_bias; });
}

bool TrainsVocabulary(const ModelConfig& config) {
  std::vector<ParameterSpec> ends;
  for (const int layer : {0, config.layers() - 1}) AppendParameters(config, layer, ends);
  return std::ranges::none_of(ends,
                              [](const ParameterSpec& spec) { return spec.has_token_rows && !spec.trains; });
}

bool HaveSameTensors(const ModelConfig& first, const ModelConfig& second) {
  const auto key = [](const ParameterSpec& spec) {
    return std::tie(spec.name, spec.rows, spec.cols, spec.alias_of, spec.init_mean);
  };
  const auto extents = [](const ModelConfig& config, int layer) {
    return TraitsOf(config, config.SpecOf(layer)).sharded_extents;
  };
  if (!std::ranges::equal(ParameterTable(first), ParameterTable(second), {}, key, key)) return false;
  for (int layer = 0; layer < first.layers(); ++layer) {  // the same matrices may hold other heads
    if (extents(first, layer) != extents(second, layer)) return false;
  }
  return true;
}

std::string Serialize(const ModelConfig& config) {
  std::string text =
      absl::StrFormat("family=%s vocabulary=%d hidden=%d blocks=%d tied=%d init=%.17g padding=%d",
                      config.family, config.vocabulary, config.hidden, config.blocks(),
                      config.tied_embeddings, config.init_stddev, config.padding_token.value_or(-1));
  std::vector<Fields> fields;
  for (const LayerSpec& spec : config.specs) fields.push_back(FieldsOf(config, spec));
  std::map<std::string, std::vector<std::string>> values;
  for (const int spec : config.spec_of_layer) {
    for (const auto& [key, value] : fields[spec]) values[key].push_back(value);
  }
  for (auto& [key, of_layers] : values) {
    if (std::ranges::count(of_layers, of_layers[0]) == std::ssize(of_layers)) of_layers.resize(1);
    absl::StrAppend(&text, " ", key, "=", absl::StrJoin(of_layers, "/"));
  }
  return text;
}

absl::Status CheckConfig(const ModelConfig& config) {
  constexpr int kMaxVocabulary = 1 << 24;
  if (config.vocabulary < 1 || config.vocabulary > kMaxVocabulary)
    return Invalid("vocab_size is %d; it must be from 1 to %d", config.vocabulary, kMaxVocabulary);
  if (config.padding_token && (*config.padding_token < 0 || *config.padding_token >= config.vocabulary)) {
    return Invalid("pad_token_id is %d, outside the vocabulary of %d", *config.padding_token,
                   config.vocabulary);
  }
  return absl::OkStatus();
}

absl::Status CheckSequence(const ModelConfig& config, int seq) {
  for (const LayerSpec& spec : config.specs) {
    if (TraitsOf(config, spec).has_learned_positions && seq > config.max_positions)
      return Invalid("--seq-length %d is past the model's %d learned positions", seq, config.max_positions);
  }
  return absl::OkStatus();
}

absl::Status CheckTpSize(const ModelConfig& config, int64_t tokens, int tp_size) {
  constexpr int kMostHeads = 1024;
  const std::string obstacle = WhatDoesNotDivide(config, tokens, tp_size);
  if (obstacle.empty()) return absl::OkStatus();
  std::vector<int> fitting;
  for (int size = 1; size <= kMostHeads; ++size) {
    if (tokens % size == 0 && WhatDoesNotDivide(config, tokens, size).empty()) fitting.push_back(size);
  }
  return Invalid("--tensor-parallel-size %d does not divide %s; the sizes that fit are %s", tp_size, obstacle,
                 absl::StrJoin(fitting, ", "));
}

absl::Status CheckFp8Sizes(const ModelConfig& config, int64_t tokens, int tp_size) {
  std::vector<Extent> extents = {{"the hidden size", config.hidden}};
  for (const LayerSpec& spec : config.specs) {
    for (const auto& [what, size] : TraitsOf(config, spec).matmul_widths)
      extents.push_back({what, size / tp_size});
  }
  extents.push_back({"the tokens in a micro-batch", tokens});
  for (const auto& [what, size] : extents) {
    if (size % kFp8Multiple == 0) continue;
    return Invalid("--precision fp8 needs %s (%d%s) to be a multiple of %d", what, size,
                   tp_size > 1 ? " on each tensor-parallel rank" : "", kFp8Multiple);
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
