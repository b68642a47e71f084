#include "tests/support/models.h"

#include "models/families/family.h"
#include "models/families/hf_config.h"

namespace eagerpipe {

void SetKeys(ModelConfig& model, const nlohmann::json& keys) {
  const nlohmann::json set_directly = {{"tie_word_embeddings", model.tied_embeddings},
                                       {"initializer_range", model.init_stddev}};
  model = WithKeys(model, With(set_directly, keys)).value();
}

ModelConfig SmallModel(const std::string& model_type) {
  nlohmann::json keys = With(Sizes(67, 24, 3, 4, 2, 43, 64), {{"model_type", model_type},
                                                              {"head_dim", 8},
                                                              {"n_inner", 43},
                                                              {"rms_norm_eps", 1e-5},
                                                              {"pad_token_id", nullptr},
                                                              {"tie_word_embeddings", false},
                                                              {"initializer_range", 0.2}});
  if (model_type == "llama") return ParseHfConfig(keys).value();
  keys.update(nlohmann::json::parse(R"({
      "attention_bias": true, "mlp_bias": true, "sliding_window": 5, "use_sliding_window": true,
      "max_window_layers": 1, "sliding_window_pattern": 2, "no_rope_layer_interval": 2,
      "query_pre_attn_scalar": 6, "embedding_multiplier": 3, "residual_multiplier": 0.7,
      "attention_multiplier": 0.4, "logits_scaling": 2,
      "num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10,
      "shared_expert_intermediate_size": 14, "mlp_only_layers": [1], "n_group": 3, "topk_group": 2})"));
  // Without RoPE, softmax ignores the keys' bias, whose gradient is then rounding noise.
  if (model_type == "smollm3") keys["attention_bias"] = false;
  if (model_type == "phi3") keys["partial_rotary_factor"] = 0.5;
  return ParseHfConfig(keys).value();
}

std::vector<std::string> TextModelTypes() {
  std::vector<std::string> types = ModelTypes();
  std::erase_if(types, [](const std::string& type) { return !FindFamily(type)->text_model_type.empty(); });
  return types;
}

}  // namespace eagerpipe
