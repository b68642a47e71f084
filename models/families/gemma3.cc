#include <cmath>

#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribeGemma3(ConfigKeys& keys, ModelConfig& model) {
  keys.Require("final_logit_softcapping", nullptr);
  keys.Require("use_bidirectional_attention", false);
  Decoder decoder = ReadDecoder(keys, model, "hidden_activation");
  ReadAttentionBias(keys, decoder);
  decoder.embedding.scale = std::sqrt(model.hidden);
  decoder.head.norm.kind = NormKind::kZeroCentredRms;
  decoder.attention.residual.pre_norm = decoder.NormNamed("input_layernorm");
  decoder.attention.residual.post_norm = decoder.NormNamed("post_attention_layernorm");
  decoder.mlp.residual.pre_norm = decoder.NormNamed("pre_feedforward_layernorm");
  decoder.mlp.residual.post_norm = decoder.NormNamed("post_feedforward_layernorm");
  decoder.attention.query_norm = decoder.NormNamed("self_attn.q_norm");
  decoder.attention.key_norm = decoder.NormNamed("self_attn.k_norm");
  decoder.attention.score_scale = 1 / std::sqrt(keys.Positive("query_pre_attn_scalar"));
  StackByLayerType(keys, decoder, keys.Size("sliding_window_pattern", kMaxBlocks),
                   keys.Positive("rope_local_base_freq"), model);
}

void DescribeMultimodalGemma3(ConfigKeys& keys, ModelConfig& model) {
  DescribeGemma3(keys, model);
  model.naming.other_prefixes = {{"", "language_model."}, {"model.", "model.language_model."}};
  model.naming.loaded_spelling = 2;
  model.naming.passed_prefixes = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                  "model.multi_modal_projector."};
}

nlohmann::json LargeGemma3(int hidden, int blocks, int heads, int ffn) {
  return With(Sizes(262208, hidden, blocks, heads, heads / 2, ffn, 131072),
              {{"sliding_window", 1024}, {"rope_scaling", {{"rope_type", "linear"}, {"factor", 8.0}}}});
}

}  // namespace

Family Gemma3Family() {
  return {
      .model_type = "gemma3_text",
      .architecture = "Gemma3ForCausalLM",
      .defaults = With(Sizes(262208, 2304, 26, 8, 4, 9216, 131072), nlohmann::json::parse(R"({
              "head_dim": 256, "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh",
              "rms_norm_eps": 1e-6, "pad_token_id": 0, "tie_word_embeddings": true, "sliding_window": 4096,
              "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4})")),
      .describe = DescribeGemma3,
      .presets = {{"gemma-3-270m",
                   With(Sizes(262144, 640, 18, 4, 1, 2048, 32768), {{"sliding_window", 512}})},
                  {"gemma-3-1b", With(Sizes(262144, 1152, 26, 4, 1, 6912, 32768), {{"sliding_window", 512}})},
                  {"gemma-3-4b", LargeGemma3(2560, 34, 8, 10240)},
                  {"gemma-3-12b", LargeGemma3(3840, 48, 16, 15360)},
                  {"gemma-3-27b", With(LargeGemma3(5376, 62, 32, 21504),
                                       {{"head_dim", 128}, {"query_pre_attn_scalar", 168}})}},
      .local_theta_key = "rope_local_base_freq"};
}

Family MultimodalGemma3Family() {
  Family family = Gemma3Family();
  family.text_model_type = std::exchange(family.model_type, "gemma3");
  family.architecture = "Gemma3ForConditionalGeneration";
  family.describe = DescribeMultimodalGemma3;
  family.presets.clear();
  return family;
}

}  // namespace eagerpipe
