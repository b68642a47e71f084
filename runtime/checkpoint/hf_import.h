#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/parameters.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/host_copy.h"

namespace eagerpipe {

// The weights of a Hugging Face folder, in one safetensors file or several. Only headers are read until a
// parameter is loaded, so a rank reads only its own tensors.
class HfWeights {
 public:
  // Refuses a folder unless its tensors are exactly those of `table`, in name, shape and a float type.
  static absl::StatusOr<HfWeights> Open(const std::filesystem::path& folder,
                                        const std::vector<ParameterSpec>& table);

  // Fills this rank's part of the master weights. They may be of a larger vocabulary; see new_rows.h.
  void Load(const Parameter& parameter, HostCopier& copier) const;

  // By the folder's name for each weight.
  std::map<std::string, std::string> Dtypes() const;

 private:
  absl::Status AddFile(const std::filesystem::path& path);
  void FindTiedEmbedding(const std::vector<ParameterSpec>& table);
  absl::Status CheckAgainst(const std::vector<ParameterSpec>& table) const;
  const StoredTensor& TensorOf(const HfPart& part) const;

  std::vector<MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

// `matrix` has `rows` rows.
std::vector<float> Transposed(std::span<const float> matrix, int64_t rows);

// For `TrainerOptions::load_weights`. `config` is the folder's.
std::function<absl::Status(const Parameters&, HostCopier&)> HfLoader(const std::filesystem::path& folder,
                                                                     const ModelConfig& config);

}  // namespace eagerpipe
