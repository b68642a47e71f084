#include "models/parameter_table.h"

#include <cmath>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/device/tensor.h"

namespace eagerpipe {
namespace {

constexpr int64_t kVocabularyMultiple = 64;  // keeps the head's products on the fast, aligned kernels

class TableBuilder {
 public:
  explicit TableBuilder(const ModelConfig& config) : config_(config) {}

  std::vector<ParameterSpec> Build() && {
    for (; layer_ < config_.layers(); ++layer_) {
      switch (KindOfLayer(config_, layer_)) {
        case LayerKind::kEmbedding:
          AddEmbedding();
          break;
        case LayerKind::kAttention:
          config_.is_gpt2() ? AddGpt2Attention() : AddAttention();
          break;
        case LayerKind::kMlp:
          config_.is_gpt2() ? AddGpt2Mlp() : AddMlp();
          break;
        case LayerKind::kHead:
          AddNorm("head.norm", config_.is_gpt2() ? "transformer.ln_f" : "model.norm");
          AddVocabularyMatrix("head.out", Role::kOut, "lm_head.weight").is_tied_copy =
              config_.tied_embeddings;
          break;
      }
    }
    return std::move(table_);
  }

 private:
  std::string Name(const char* name) const {
    return absl::StrCat("blocks.", BlockOfLayer(layer_), ".", name);
  }
  std::string HfName(const char* name) const {
    return absl::StrCat(config_.is_gpt2() ? "transformer.h." : "model.layers.", BlockOfLayer(layer_), ".",
                        name);
  }

  void AddEmbedding() {
    AddVocabularyMatrix("embedding", Role::kIn,
                        config_.is_gpt2() ? "transformer.wte.weight" : "model.embed_tokens.weight");
    if (config_.is_gpt2())
      AddMatrix("positions", Role::kPositions, config_.hidden,
                {{"transformer.wpe.weight", config_.max_positions}});
  }

  void AddAttention() {
    const int64_t dim = config_.head_dim, queries = config_.heads * dim, keys = config_.kv_heads * dim;
    AddNorm(Name("attention.norm"), HfName("input_layernorm"));
    AddLinear(Name("attention.qkv"), Role::kIn, config_.hidden, config_.has_qkv_bias(),
              {{HfName("self_attn.q_proj"), queries},
               {HfName("self_attn.k_proj"), keys},
               {HfName("self_attn.v_proj"), keys}});
    if (config_.has_head_norm()) {
      AddVector(Name("attention.head_norm"), Role::kHeadNorm, 1,
                {{HfName("self_attn.q_norm.weight"), dim}, {HfName("self_attn.k_norm.weight"), dim}});
    }
    AddLinear(Name("attention.out"), Role::kOut, queries, config_.has_out_bias(),
              {{HfName("self_attn.o_proj"), config_.hidden}});
  }

  void AddMlp() {
    AddNorm(Name("mlp.norm"), HfName("post_attention_layernorm"));
    AddLinear(Name("mlp.gate_up"), Role::kIn, config_.hidden, false,
              {{HfName("mlp.gate_proj"), config_.ffn}, {HfName("mlp.up_proj"), config_.ffn}});
    AddLinear(Name("mlp.down"), Role::kOut, config_.ffn, false, {{HfName("mlp.down_proj"), config_.hidden}});
  }

  void AddGpt2Attention() {
    AddNorm(Name("attention.norm"), HfName("ln_1"));
    AddLinear(Name("attention.qkv"), Role::kIn, config_.hidden, true,
              {{HfName("attn.c_attn"), int64_t{3} * config_.hidden, true}}, /*sections_in_each=*/3);
    AddLinear(Name("attention.out"), Role::kOut, config_.hidden, true,
              {{HfName("attn.c_proj"), config_.hidden, true}});
  }

  void AddGpt2Mlp() {
    AddNorm(Name("mlp.norm"), HfName("ln_2"));
    AddLinear(Name("mlp.up"), Role::kIn, config_.hidden, true, {{HfName("mlp.c_fc"), config_.ffn, true}});
    AddLinear(Name("mlp.down"), Role::kOut, config_.ffn, true,
              {{HfName("mlp.c_proj"), config_.hidden, true}});
  }

  // `modules` are named without ".weight".
  void AddLinear(const std::string& name, Role role, int64_t inputs, bool has_bias,
                 const std::vector<HfPart>& modules, int sections_in_each = 1) {
    std::vector<HfPart> weights, biases;
    std::vector<int64_t> sections;
    for (const HfPart& module : modules) {
      weights.push_back({module.name + ".weight", module.rows, module.transposed});
      biases.push_back({module.name + ".bias", module.rows});
      sections.insert(sections.end(), sections_in_each, module.rows / sections_in_each);
    }
    ParameterSpec& weight = AddMatrix(name, role, inputs, std::move(weights));
    weight.cut = role == Role::kIn ? Cut::kRows : Cut::kColumns;
    weight.sections = sections;
    // GPT-2 shrinks what is added to the residual stream, so that its variance does not grow with depth.
    if (config_.is_gpt2() && role == Role::kOut)
      weight.init_stddev /= std::sqrt(2 * static_cast<float>(config_.blocks));
    if (!has_bias) return;
    AddVector(name + ".bias", role == Role::kIn ? Role::kInBias : Role::kOutBias, 0, std::move(biases));
    if (role == Role::kIn)
      std::tie(table_.back().cut, table_.back().sections) = std::pair(Cut::kRows, sections);
  }

  ParameterSpec& AddMatrix(std::string name, Role role, int64_t cols, std::vector<HfPart> parts) {
    int64_t rows = 0;
    for (const HfPart& part : parts) rows += part.rows;
    return table_.emplace_back(ParameterSpec{.name = std::move(name),
                                             .layer = layer_,
                                             .role = role,
                                             .rows = rows,
                                             .cols = cols,
                                             .init_stddev = static_cast<float>(config_.init_stddev),
                                             .parts = std::move(parts)});
  }

  ParameterSpec& AddVocabularyMatrix(std::string name, Role role, std::string hf_name) {
    ParameterSpec& spec =
        AddMatrix(std::move(name), role, config_.hidden, {{std::move(hf_name), config_.vocabulary}});
    spec.row_multiple = kVocabularyMultiple;
    spec.has_token_rows = true;
    spec.cut = Cut::kRows;
    spec.sections = {spec.rows};
    return spec;
  }

  void AddVector(std::string name, Role role, float value, std::vector<HfPart> parts) {
    ParameterSpec& spec = AddMatrix(std::move(name), role, 1, std::move(parts));
    spec.cols = spec.rows;
    spec.rows = 1;
    spec.is_vector = true;
    spec.init_mean = value;
    spec.init_stddev = 0;
  }

  void AddNorm(const std::string& name, const std::string& module) {
    AddVector(name, Role::kNorm, 1, {{module + ".weight", config_.hidden}});
    if (config_.is_gpt2())
      AddVector(name + ".bias", Role::kNormBias, 0, {{module + ".bias", config_.hidden}});
  }

  const ModelConfig& config_;
  int layer_ = 0;
  std::vector<ParameterSpec> table_;
};

}  // namespace

std::vector<int64_t> HfShape(const ParameterSpec& spec, const HfPart& part) {
  if (spec.is_vector) return {part.rows};
  return part.transposed ? std::vector{spec.cols, part.rows} : std::vector{part.rows, spec.cols};
}

std::vector<ParameterSpec> ParameterTable(const ModelConfig& config) { return TableBuilder(config).Build(); }

int64_t CountParameters(const ModelConfig& config) {
  int64_t count = 0;
  for (const ParameterSpec& spec : ParameterTable(config))
    count += spec.is_tied_copy ? 0 : spec.rows * spec.cols;
  return count;
}

}  // namespace eagerpipe
