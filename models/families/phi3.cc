#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribePhi3(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  model.has_dropout |= keys.Number("resid_pdrop", 0) != 0;
  decoder.attention.residual.in.modules = {"self_attn.qkv_proj"};
  decoder.mlp.residual.in.modules = {"mlp.gate_up_proj"};
  nlohmann::json rope = GatherRopeKeys(keys);
  const nlohmann::json type = rope.value("rope_type", rope.value("type", nlohmann::json()));
  if (type == "su" || type == "yarn") rope["rope_type"] = "longrope";  // its earlier names
  decoder.attention.rope = RopeOfKeys(keys, rope, decoder.attention.head_dim, /*may_be_partial=*/true);
  if (keys.Has("sliding_window")) decoder.attention.window = keys.Size("sliding_window", kMaxPositions);
  decoder.Stack(model);
}

}  // namespace

Family Phi3Family() {
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .defaults = nlohmann::json::parse(R"({
              "vocab_size": 32064, "hidden_size": 3072, "num_hidden_layers": 32, "num_attention_heads": 32,
              "intermediate_size": 8192, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
              "original_max_position_embeddings": 4096, "rope_theta": 1e4, "pad_token_id": 32000})"),
          .describe = DescribePhi3,
          .presets = {{"phi-3-mini", {{"num_key_value_heads", 32}, {"sliding_window", 2047}}},
                      // At its original length, without the lists of divisors that extend it.
                      {"phi-4-mini",
                       With(Sizes(200064, 3072, 32, 24, 8, 8192, 4096), {{"partial_rotary_factor", 0.75},
                                                                         {"tie_word_embeddings", true},
                                                                         {"pad_token_id", 199999}})},
                      {"phi-4", With(Sizes(100352, 5120, 40, 40, 10, 17920, 16384),
                                     {{"rope_theta", 2.5e5},
                                      {"original_max_position_embeddings", 16384},
                                      {"pad_token_id", 100349}})}},
          .has_retired_remote_code = true};
}

}  // namespace eagerpipe
