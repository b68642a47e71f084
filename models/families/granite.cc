#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribeGranite(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  ReadMlpBias(keys, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  decoder.embedding.scale = keys.Positive("embedding_multiplier", 1);
  decoder.attention.score_scale = keys.Positive("attention_multiplier", 1);
  decoder.attention.residual.scale = decoder.mlp.residual.scale = keys.Positive("residual_multiplier", 1);
  decoder.head.logit_scale = 1 / keys.Positive("logits_scaling", 1);
  decoder.Stack(model);
}

nlohmann::json Granite(int hidden, int ffn, double attention_multiplier, double logits_scaling) {
  return With(Sizes(49159, hidden, 40, 32, 8, ffn, 131072), {{"rms_norm_eps", 1e-5},
                                                             {"rope_theta", 1e7},
                                                             {"tie_word_embeddings", true},
                                                             {"embedding_multiplier", 12.0},
                                                             {"residual_multiplier", 0.22},
                                                             {"attention_multiplier", attention_multiplier},
                                                             {"logits_scaling", logits_scaling}});
}

}  // namespace

Family GraniteFamily() {
  return {"granite",
          "GraniteForCausalLM",
          LlamaFamily().defaults,
          DescribeGranite,
          {{"granite-3.3-2b", Granite(2048, 8192, 1.0 / 64, 8)},
           {"granite-3.3-8b", Granite(4096, 12800, 1.0 / 128, 16)}}};
}

}  // namespace eagerpipe
