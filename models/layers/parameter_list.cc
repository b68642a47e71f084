#include "models/layers/parameter_list.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "models/layers/declaration.h"

namespace eagerpipe {

ParameterList::ParameterList(const ModelConfig& config, int layer, std::vector<ParameterSpec>& table)
    : config_(config), layer_(layer), name_(NameOfLayer(config, layer)), table_(table) {
  if (TraitsOf(config, config.SpecOf(layer)).is_in_block)
    hf_prefix_ = absl::StrCat(config.naming.block_prefix, BlockOfLayer(layer), ".");
}

ParameterSpec& ParameterList::AddMatrix(const std::string& role, int64_t cols, std::vector<HfPart> parts) {
  int64_t rows = 0;
  for (const HfPart& part : parts) rows += part.rows;
  return table_.emplace_back(ParameterSpec{.name = absl::StrCat(name_, ".", role),
                                           .layer = layer_,
                                           .role = role,
                                           .rows = rows,
                                           .cols = cols,
                                           .trains = !config_.TuningOf(layer_).frozen.contains(role),
                                           .init_stddev = static_cast<float>(config_.init_stddev),
                                           .parts = std::move(parts)});
}

ParameterSpec& ParameterList::AddVector(const std::string& role, float value, std::vector<HfPart> parts) {
  ParameterSpec& spec = AddMatrix(role, 1, std::move(parts));
  std::swap(spec.rows, spec.cols);
  spec.is_vector = true;
  spec.init_mean = value;
  spec.init_stddev = 0;
  return spec;
}

ParameterSpec& ParameterList::AddVocabularyMatrix(const std::string& role, const std::string& module) {
  ParameterSpec& spec = AddMatrix(role, config_.hidden, {WeightOf(module, config_.vocabulary)});
  spec.row_multiple = 64;  // keeps the head's matmuls on the fast, aligned kernels
  spec.has_token_rows = true;
  spec.shard_dim = ShardDim::kRows;
  spec.sections = {spec.rows};
  return spec;
}

void ParameterList::AddNorm(const std::string& role, const NormSpec& norm) {
  if (!norm.exists()) return;
  AddVector(role, NeutralWeight(norm.kind), {WeightOf(norm.module, config_.hidden)});
  if (norm.kind == NormKind::kLayerNorm)
    AddVector(role + ".bias", 0, {TensorNamed(norm.module + ".bias", config_.hidden)});
}

void ParameterList::AddLinear(const std::string& role, const LinearSpec& linear, int64_t inputs,
                              const std::vector<int64_t>& sections, ShardDim shard_dim) {
  const int64_t outputs = std::accumulate(sections.begin(), sections.end(), int64_t{0});
  std::vector<HfPart> weights, biases;
  for (size_t i = 0; i < linear.modules.size(); ++i) {
    const int64_t rows = linear.modules.size() == 1 ? outputs : sections[i];
    weights.push_back(WeightOf(linear.modules[i], rows));
    weights.back().transposed = linear.stored_transposed;
    biases.push_back(TensorNamed(linear.modules[i] + ".bias", rows));
  }
  ParameterSpec& weight = AddMatrix(role, inputs, std::move(weights));
  weight.is_matmul_weight = weight.has_deferrable_grad = true;
  weight.init_stddev /= linear.init_divisor;
  weight.shard_dim = shard_dim;
  weight.sections = sections;
  const auto& adapted = config_.TuningOf(layer_).adapted;
  if (adapted.contains(role)) AddAdapters(static_cast<int>(table_.size()) - 1, adapted.at(role));
  if (!linear.has_bias) return;
  ParameterSpec& bias = AddVector(role + ".bias", 0, std::move(biases));
  if (shard_dim != ShardDim::kRows) return;
  bias.shard_dim = shard_dim;
  bias.sections = sections;
}

void ParameterList::AddExperts(const std::string& role, const LinearSpec& linear, int experts, int64_t inputs,
                               const std::vector<int64_t>& sections, ShardDim shard_dim) {
  const size_t number_at = linear.modules[0].find("{}");
  std::vector<HfPart> parts;
  std::vector<int64_t> all_sections;
  for (int expert = 0; expert < experts; ++expert) {
    all_sections.insert(all_sections.end(), sections.begin(), sections.end());
    for (size_t i = 0; i < sections.size() && number_at != std::string::npos; ++i)
      parts.push_back(WeightOf(std::string(linear.modules[i]).replace(number_at, 2, std::to_string(expert)),
                               sections[i]));
  }
  if (parts.empty()) {
    parts = {
        WeightOf(linear.modules[0], std::accumulate(all_sections.begin(), all_sections.end(), int64_t{0}))};
    parts[0].stacked = experts;
  }
  ParameterSpec& weight = AddMatrix(role, inputs, std::move(parts));
  weight.has_deferrable_grad = weight.stacks_experts = true;
  weight.shard_dim = shard_dim;
  weight.sections = std::move(all_sections);
}

// Each part has its own pair, as in PEFT; their As are stacked, and so are their Bs. The matrix on the
// weight's sharded side is sharded like it, and the other is replicated.
void ParameterList::AddAdapters(int weight_index, const std::vector<int>& adapted_parts) {
  const ParameterSpec weight = table_[weight_index];
  std::vector<HfPart> a_parts, b_parts;
  std::vector<int64_t> sections;
  for (const int part : adapted_parts) {
    a_parts.push_back({AdapterName(weight.parts[part], 'A'), config_.tuning.lora_rank});
    b_parts.push_back({AdapterName(weight.parts[part], 'B'), weight.parts[part].rows});
    sections.push_back(weight.parts[part].rows);
  }
  const auto add = [&](const char* suffix, int64_t cols, std::vector<HfPart> parts,
                       ShardDim side) -> ParameterSpec& {
    ParameterSpec& spec = AddMatrix(weight.role + suffix, cols, std::move(parts));
    spec.adapts = weight_index;
    spec.init_stddev = 0;
    if (weight.shard_dim == side) spec.shard_dim = side;
    return spec;
  };
  add(".lora_a", weight.cols, std::move(a_parts), ShardDim::kColumns).init_bound =
      1 / std::sqrt(static_cast<float>(weight.cols));
  add(".lora_b", config_.tuning.lora_rank, std::move(b_parts), ShardDim::kRows).sections =
      weight.parts.size() == 1 ? weight.sections : sections;
}

int ParameterList::IndexOfEmbedding() const {
  return static_cast<int>(std::ranges::find_if(table_, &ParameterSpec::has_token_rows) - table_.begin());
}

}  // namespace eagerpipe
