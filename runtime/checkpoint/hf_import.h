#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layers/config.h"
#include "models/params/parameters.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/engine/trainer.h"

namespace eagerpipe {

// The files that should hold a folder's weights: the single one, or those that its index lists.
absl::StatusOr<std::set<std::string>> WeightFileNames(const std::filesystem::path& folder);

// The weights of a Hugging Face folder, in one safetensors file or several. Only headers are read until a
// parameter is loaded, so a rank reads only its own tensors.
class HfWeights {
 public:
  // Refuses a folder unless its tensors are exactly the model's, in name, shape and a float type, beside
  // those that its family drops or passes through.
  static absl::StatusOr<HfWeights> Open(const std::filesystem::path& folder, const ModelConfig& model);

  // The same for the model's LoRA adapters alone. `stored` has them under the names of their parts.
  static absl::StatusOr<HfWeights> OfAdapters(MappedTensors stored, const ModelConfig& model);

  // Fills this rank's part of the master weights. They may be of a larger vocabulary; see new_rows.h.
  void Load(const Parameters& parameters, HostCopier& copier) const;

  // Null if there is no tensor for that part's name.
  const StoredTensor* Find(const std::string& name) const;

  // Laid out as in its parameter.
  std::vector<float> Read(const HfPart& part) const;

  // By the folder's name for each weight.
  std::map<std::string, std::string> Dtypes() const;

  // See `HfNaming::passed_prefixes`.
  MappedTensors PassedThrough() const;

 private:
  void FindTiedEmbedding(const std::vector<ParameterSpec>& table);
  absl::Status CheckAgainst(const std::vector<ParameterSpec>& table) const;
  const StoredTensor& TensorOf(const HfPart& part) const { return *Find(part.name); }
  void Load(const Parameter& parameter, HostCopier& copier) const;

  HfNaming naming_;
  MappedTensors stored_;
  bool holds_adapters_ = false;
};

// `matrix` has `rows` rows.
std::vector<float> Transposed(std::span<const float> matrix, int64_t rows);

// For `TrainerOptions::load_weights`. `config` is the folder's.
WeightLoader HfLoader(const std::filesystem::path& folder, const ModelConfig& config);

}  // namespace eagerpipe
