#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

Decoder ReadGraniteDecoder(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  decoder.embedding.scale = keys.Positive("embedding_multiplier", 1);
  decoder.attention.score_scale = keys.Positive("attention_multiplier", 1);
  decoder.attention.residual.scale = decoder.mlp.residual.scale = keys.Positive("residual_multiplier", 1);
  decoder.head.logit_scale = 1 / keys.Positive("logits_scaling", 1);
  return decoder;
}

void DescribeGranite(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadGraniteDecoder(keys, model);
  ReadMlpBias(keys, decoder);
  decoder.Stack(model);
}

void DescribeGraniteMoe(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadGraniteDecoder(keys, model);
  const ExpertNames names{"num_local_experts",
                          8,
                          "intermediate_size",
                          "block_sparse_moe.router.layer",
                          {"block_sparse_moe.input_linear"},
                          "block_sparse_moe.output_linear"};
  ReadExperts(keys, names, decoder).router.shape.normalizes = true;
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

nlohmann::json GraniteMoe(int hidden, int blocks, int heads, int experts, double theta) {
  return With(With(Granite(hidden, 512, 1.0 / 64, 6), Sizes(49155, hidden, blocks, heads, 8, 512, 131072)),
              {{"rms_norm_eps", 1e-6},
               {"rope_theta", theta},
               {"num_local_experts", experts},
               {"num_experts_per_tok", 8}});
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

Family GraniteMoeFamily() {
  return {"granitemoe",
          "GraniteMoeForCausalLM",
          With(LlamaFamily().defaults, {{"num_experts_per_tok", 2}}),
          DescribeGraniteMoe,
          {{"granite-3.1-1b-a400m", GraniteMoe(1024, 24, 16, 32, 1.5e6)},
           {"granite-3.1-3b-a800m", GraniteMoe(1536, 32, 24, 40, 1e7)}}};
}

}  // namespace eagerpipe
