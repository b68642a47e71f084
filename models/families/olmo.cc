#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

constexpr double kOlmo3Theta = 5e5;

Decoder ReadWithQkNorms(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  decoder.attention.query_norm = decoder.NormNamed("self_attn.q_norm");
  decoder.attention.key_norm = decoder.NormNamed("self_attn.k_norm");
  decoder.attention.norms_each_head = false;
  return decoder;
}

Decoder ReadOlmoDecoder(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadWithQkNorms(keys, model);
  decoder.attention.residual.pre_norm = decoder.mlp.residual.pre_norm = {};
  decoder.attention.residual.post_norm = decoder.NormNamed("post_attention_layernorm");
  decoder.mlp.residual.post_norm = decoder.NormNamed("post_feedforward_layernorm");
  return decoder;
}

void DescribeOlmo2(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadOlmoDecoder(keys, model);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  decoder.Stack(model);
}

void DescribeOlmo3(ConfigKeys& keys, ModelConfig& model) {
  StackByLayerType(keys, ReadOlmoDecoder(keys, model), /*period=*/4, kOlmo3Theta, model);
}

void DescribeOlmoe(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadWithQkNorms(keys, model);
  keys.Require("clip_qkv", nullptr);
  ReadExperts(keys, {"num_experts", 64, "intermediate_size"}, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  decoder.Stack(model);
}

nlohmann::json OlmoDefaults() {
  return nlohmann::json::parse(R"({
      "vocab_size": 50304, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
      "intermediate_size": 11008, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1})");
}

nlohmann::json Olmo2(int hidden, int blocks, int heads, int kv_heads, int ffn) {
  return With(Sizes(100352, hidden, blocks, heads, kv_heads, ffn, 4096),
              {{"rms_norm_eps", 1e-6}, {"rope_theta", 5e5}, {"pad_token_id", 100277}});
}

nlohmann::json Olmo3(int hidden, int blocks, int heads, int kv_heads, int ffn) {
  return With(Olmo2(hidden, blocks, heads, kv_heads, ffn),
              {{"vocab_size", 100278},
               {"max_position_embeddings", 65536},
               {"rope_scaling",
                {{"rope_type", "yarn"}, {"factor", 8.0}, {"original_max_position_embeddings", 8192}}}});
}

}  // namespace

Family Olmo2Family() {
  return {"olmo2",
          "Olmo2ForCausalLM",
          With(OlmoDefaults(), {{"rope_theta", 1e4}}),
          DescribeOlmo2,
          {{"olmo-2-1b", Olmo2(2048, 16, 16, 16, 8192)},
           {"olmo-2-7b", Olmo2(4096, 32, 32, 32, 11008)},
           {"olmo-2-13b", Olmo2(5120, 40, 40, 40, 13824)},
           {"olmo-2-32b", Olmo2(5120, 64, 40, 8, 27648)}}};
}

Family Olmo3Family() {
  return {"olmo3",
          "Olmo3ForCausalLM",
          With(OlmoDefaults(), {{"rope_theta", kOlmo3Theta}, {"sliding_window", 4096}}),
          DescribeOlmo3,
          {{"olmo-3-7b", Olmo3(4096, 32, 32, 32, 11008)}, {"olmo-3-32b", Olmo3(5120, 64, 40, 8, 27648)}}};
}

Family OlmoeFamily() {
  return {"olmoe",
          "OlmoeForCausalLM",
          With(OlmoDefaults(), nlohmann::json::parse(R"({
              "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16, "intermediate_size": 2048,
              "max_position_embeddings": 4096, "rope_theta": 1e4, "num_experts_per_tok": 8})")),
          DescribeOlmoe,
          {{"olmoe-1b-7b", {{"intermediate_size", 1024}, {"num_experts", 64}}}}};
}

}  // namespace eagerpipe
