#include "models/parameter_table.h"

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
          AddVocabularyMatrix("embedding", Role::kIn, "model.embed_tokens.weight");
          break;
        case LayerKind::kAttention:
          AddAttention();
          break;
        case LayerKind::kMlp:
          AddMlp();
          break;
        case LayerKind::kHead:
          AddNorm("head.norm", "model.norm.weight");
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
    return absl::StrCat("model.layers.", BlockOfLayer(layer_), ".", name, ".weight");
  }

  void AddAttention() {
    const int64_t queries = int64_t{config_.heads} * config_.head_dim;
    const int64_t keys = int64_t{config_.kv_heads} * config_.head_dim;
    AddNorm(Name("attention.norm"), HfName("input_layernorm"));
    AddMatrix(Name("attention.qkv"), Role::kIn, config_.hidden,
              {{HfName("self_attn.q_proj"), queries},
               {HfName("self_attn.k_proj"), keys},
               {HfName("self_attn.v_proj"), keys}});
    AddMatrix(Name("attention.out"), Role::kOut, queries, {{HfName("self_attn.o_proj"), config_.hidden}});
  }

  void AddMlp() {
    AddNorm(Name("mlp.norm"), HfName("post_attention_layernorm"));
    AddMatrix(Name("mlp.gate_up"), Role::kIn, config_.hidden,
              {{HfName("mlp.gate_proj"), config_.ffn}, {HfName("mlp.up_proj"), config_.ffn}});
    AddMatrix(Name("mlp.down"), Role::kOut, config_.ffn, {{HfName("mlp.down_proj"), config_.hidden}});
  }

  ParameterSpec& AddMatrix(std::string name, Role role, int64_t cols, std::vector<HfPart> parts) {
    int64_t rows = 0;
    for (const HfPart& part : parts) rows += part.rows;
    return table_.emplace_back(ParameterSpec{.name = std::move(name),
                                             .layer = layer_,
                                             .role = role,
                                             .rows = rows,
                                             .cols = cols,
                                             .stored_rows = rows,
                                             .init_stddev = static_cast<float>(config_.init_stddev),
                                             .parts = std::move(parts)});
  }

  ParameterSpec& AddVocabularyMatrix(std::string name, Role role, std::string hf_name) {
    ParameterSpec& spec =
        AddMatrix(std::move(name), role, config_.hidden, {{std::move(hf_name), config_.vocabulary}});
    spec.stored_rows = RoundUp(spec.rows, kVocabularyMultiple);
    return spec;
  }

  void AddNorm(std::string name, std::string hf_name) {
    ParameterSpec& spec = AddMatrix(std::move(name), Role::kNorm, config_.hidden, {{std::move(hf_name), 1}});
    spec.is_vector = true;
    spec.init_mean = 1;
    spec.init_stddev = 0;
  }

  const ModelConfig& config_;
  int layer_ = 0;
  std::vector<ParameterSpec> table_;
};

}  // namespace

std::vector<ParameterSpec> ParameterTable(const ModelConfig& config) { return TableBuilder(config).Build(); }

int64_t CountParameters(const ModelConfig& config) {
  int64_t count = 0;
  for (const ParameterSpec& spec : ParameterTable(config))
    count += spec.is_tied_copy ? 0 : spec.rows * spec.cols;
  return count;
}

}  // namespace eagerpipe
