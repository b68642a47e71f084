#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "models/layers/specs.h"
#include "models/params/parameter_spec.h"

namespace eagerpipe {

// How a family's tensors are named in a Hugging Face folder.
struct HfNaming {
  std::string block_prefix;  // the block's number follows it
  // Prefixes of names, each with another that files may have in its place.
  std::vector<std::pair<std::string, std::string>> other_prefixes;
  int loaded_spelling = 0;  // which of those, from 1, transformers' own modules have; 0 for none
  std::vector<std::string> derived_suffixes;  // of buffers that follow from the config, and are dropped
  std::vector<std::string> passed_prefixes;   // of tensors that do not train, and are exported as they came
};

// A model as a list of layers: the embedding, two layers for each block, then the head.
struct ModelConfig {
  std::string family;  // its model_type
  int vocabulary = 0, hidden = 0, max_positions = 0;
  bool tied_embeddings = false;
  double init_stddev = 0.02;
  std::optional<int> padding_token;  // its embedding gets no gradient from the inputs, as in transformers
  bool has_dropout = false;          // which is not applied
  // Each distinct pair of a spec and what trains in it once, in the order of first use.
  std::vector<LayerSpec> specs;
  std::vector<LayerTuning> tunings;
  std::vector<int> spec_of_layer;
  Tuning tuning;  // that `tunings` came from
  HfNaming naming;
  std::string source;  // the config.json that all this was read from

  int layers() const { return static_cast<int>(spec_of_layer.size()); }
  int blocks() const { return (layers() - 2) / 2; }
  const LayerSpec& SpecOf(int layer) const { return specs[spec_of_layer[layer]]; }
  const LayerTuning& TuningOf(int layer) const { return tunings[spec_of_layer[layer]]; }
  int FirstLayerWith(int spec) const;

  void AddLayer(const LayerSpec& spec, const LayerTuning& what_trains = {});
};

// Of a layer between the embedding and the head.
inline int BlockOfLayer(int layer) { return (layer - 1) / 2; }

// Every parameter, in layer order. It drives allocation, initialisation, the optimizer and import.
std::vector<ParameterSpec> ParameterTable(const ModelConfig& config);

// Of the model without its adapters, and of what trains. A tied weight counts once.
int64_t CountParameters(const ModelConfig& config);
int64_t CountTrainedParameters(const ModelConfig& config);
// Of the first, those that one token uses.
int64_t CountActiveParameters(const ModelConfig& config);

// Nothing for a layer without experts.
std::optional<RouterShape> RouterOf(const ModelConfig& config, int layer);
bool HasExperts(const ModelConfig& config);

// Whether the embedding and the head both train, so that the vocabulary can grow.
bool TrainsVocabulary(const ModelConfig& config);
inline bool TrainsTiedWeight(const ModelConfig& config) {
  return config.tied_embeddings && TrainsVocabulary(config);
}

// Whether the weights of one can stand in for the other's.
bool HaveSameTensors(const ModelConfig& first, const ModelConfig& second);

// All that decides the model's arithmetic, as key=value words, so that ranks and checkpoints can compare.
std::string Serialize(const ModelConfig& config);

// Refuses a vocabulary that is past the limit or lacks the padding token.
absl::Status CheckConfig(const ModelConfig& config);

// Refuses a sequence that the model cannot run exactly.
absl::Status CheckSequence(const ModelConfig& config, int seq);

// Refuses a tensor-parallel size that does not divide the layers and a micro-batch's tokens, and lists those
// that do.
absl::Status CheckTpSize(const ModelConfig& config, int64_t tokens, int tp_size);

// Refuses matmuls whose sizes on one tensor-parallel rank do not suit FP8.
absl::Status CheckFp8Sizes(const ModelConfig& config, int64_t tokens, int tp_size);

}  // namespace eagerpipe
