#pragma once

#include <string>
#include <vector>

#include "models/layers/config.h"

namespace eagerpipe {

// Adds one layer's parameters to a model's table. A parameter is named after its layer and its role.
class ParameterList {
 public:
  // The references outlive this.
  ParameterList(const ModelConfig& config, int layer, std::vector<ParameterSpec>& table);

  // A Hugging Face tensor, inside the layer's block if it is in one.
  HfPart TensorNamed(const std::string& name, int64_t rows) const { return {hf_prefix_ + name, rows}; }
  HfPart WeightOf(const std::string& module, int64_t rows) const {
    return TensorNamed(module + ".weight", rows);
  }

  // Each result is valid until the next call.
  ParameterSpec& AddMatrix(const std::string& role, int64_t cols, std::vector<HfPart> parts);
  ParameterSpec& AddVector(const std::string& role, float value, std::vector<HfPart> parts);
  // With a row for each token, sharded by rows.
  ParameterSpec& AddVocabularyMatrix(const std::string& role, const std::string& module);

  // Its weight and, as `role`.bias, any bias. An absent norm adds nothing.
  void AddNorm(const std::string& role, const NormSpec& norm);
  // Likewise, and the two matrices of any LoRA adapters, as `role`.lora_a and `role`.lora_b. Its outputs are
  // `sections`, one after the other.
  void AddLinear(const std::string& role, const LinearSpec& linear, int64_t inputs,
                 const std::vector<int64_t>& sections, ShardDim shard_dim);
  // One such weight for each expert, one under the other. See `MoeSpec` for their modules.
  void AddExperts(const std::string& role, const LinearSpec& linear, int experts, int64_t inputs,
                  const std::vector<int64_t>& sections, ShardDim shard_dim);

  // Where the first matrix with a row for each token stands in the table.
  int IndexOfEmbedding() const;

 private:
  void AddAdapters(int weight_index, const std::vector<int>& adapted_parts);

  const ModelConfig& config_;
  int layer_;
  std::string name_, hf_prefix_;
  std::vector<ParameterSpec>& table_;
};

// What a norm's weight starts as.
inline float NeutralWeight(NormKind kind) { return kind == NormKind::kZeroCentredRms ? 0 : 1; }

}  // namespace eagerpipe
