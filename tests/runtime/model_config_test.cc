#include <nlohmann/json.hpp>

#include "models/families/hf_config.h"
#include "runtime/checkpoint/manifest.h"
#include "tests/support/checks.h"
#include "tests/support/models.h"

namespace eagerpipe {
namespace {

using testing::HasSubstr;

ModelConfig ConfigFromText(const char* text) { return ParseHfConfig(nlohmann::json::parse(text)).value(); }

TEST(Presets, HaveThePublishedKeysThatNoTensorShows) {
  const auto key = [](const char* preset, const char* name) {
    return HfConfigOf(FindPreset(preset).value()).at(name);
  };
  EXPECT_EQ(key("gpt2", "n_ctx"), 1024);
  EXPECT_EQ(key("qwen3-0.6b", "max_position_embeddings"), 40960);
  EXPECT_EQ(key("qwen2.5-0.5b", "max_position_embeddings"), 32768);
  EXPECT_EQ(key("qwen2.5-7b", "max_position_embeddings"), 131072);
  EXPECT_EQ(key("smollm2-135m", "initializer_range"), 0.041666666666666664);
}

TEST(HfConfig, WhatWeWriteReadsBack) {
  std::vector<ModelConfig> configs = {
      ConfigFromText(R"({"model_type": "mistral", "pad_token_id": -1})"),
      ConfigFromText(R"({"model_type": "qwen3", "use_sliding_window": true, "attention_bias": true})")};
  for (const auto& entry : std::filesystem::directory_iterator("tests/reference")) {
    if (std::filesystem::exists(entry.path() / "config.json"))
      configs.push_back(FindModel(entry.path()).value().config);
  }
  for (const std::string& name : PresetNames()) configs.push_back(FindPreset(name).value());
  for (const ModelConfig& config : configs) {
    const ModelConfig again = ParseHfConfig(HfConfigOf(config)).value();
    EXPECT_EQ(Serialize(again), Serialize(config));
    EXPECT_TRUE(again.specs == config.specs) << config.source;
  }
}

std::string FieldOf(const char* text, const char* key) {
  return KeysAndValues(Serialize(ConfigFromText(text)))[key];
}

TEST(HfConfig, AWindowCountsOnlyWhereTransformersUsesIt) {
  for (
      const auto& [text, windows] : {
          std::pair(R"({"model_type": "mistral"})", "4096"),
          {R"({"model_type": "mistral", "sliding_window": null})", "none"},
          {R"({"model_type": "qwen2", "sliding_window": 8})", "none"},
          {R"({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 32})", "none"},
          {R"({"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": 1, "num_hidden_layers": 3})",
           "none/4096/4096"},
          {R"({"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window": 8})",
           "8/8/8/8/8/none/8"},
          {R"({"model_type": "olmo3", "num_hidden_layers": 4, "sliding_window": 8})", "8/8/8/none"},
          {R"({"model_type": "olmo2", "sliding_window": 8})", "none"},
          {R"({"model_type": "phi3", "sliding_window": 8})", "8"},
          {R"({"model_type": "smollm3", "sliding_window": 8})", "none"},
      }) {
    EXPECT_EQ(FieldOf(text, "sliding_window"), windows) << text;
  }
}

TEST(HfConfig, DenseLayersStandWhereTransformersPutsThem) {
  EXPECT_EQ(
      FieldOf(
          R"({"model_type": "qwen3_moe", "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]})",
          "ffn"),
      "6144/128x768/6144/6144");
  EXPECT_EQ(
      FieldOf(
          R"({"model_type": "glm4_moe", "head_dim": 128, "num_hidden_layers": 3, "first_k_dense_replace": 2})",
          "ffn"),
      "10944/10944/128x1408");
}

TEST(HfConfig, EachLayerTypeHasItsOwnRope) {
  EXPECT_EQ(FieldOf(R"({"model_type": "gemma3_text", "num_hidden_layers": 2, "sliding_window_pattern": 2})",
                    "theta"),
            "10000/1000000");
  EXPECT_EQ(FieldOf(R"({"model_type": "smollm3", "num_hidden_layers": 4})", "theta"),
            "2000000/2000000/2000000/none");
}

TEST(HfConfig, LearnedPositionsLimitTheSequence) {
  EXPECT_THAT(ErrorOf(CheckSequence(ConfigFromText(R"({"model_type": "gpt2"})"), 1025)),
              HasSubstr("1024 learned positions"));
}

TEST(HfConfig, TheLimitOnPositionsIsRaisedOnlyWhereRopeDoesNotReadIt) {
  auto config =
      nlohmann::json::parse(R"({"model_type": "llama", "rope_scaling": {"rope_type": "yarn", "factor": 4}})");
  RaiseMaxPositions(config, 8192);
  EXPECT_FALSE(config.contains("max_position_embeddings"));
  config["rope_scaling"]["original_max_position_embeddings"] = 2048;
  RaiseMaxPositions(config, 8192);
  EXPECT_EQ(config["max_position_embeddings"], 8192);
}

TEST(HfConfig, BadKeysOfAnyFamilyAreRefusedByName) {
  for (const auto& [text, key] : {
           std::pair(R"({"model_type": "gemma3_text", "final_logit_softcapping": 30})",
                     "final_logit_softcapping"),
           {R"({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": true}})",
            "bidirectional"},
           {R"({"model_type": "gemma3", "text_config": {"model_type": "llama"}})", "model_type"},
           {R"({"model_type": "gemma3_text", "sliding_window": null})", "sliding_window"},
           {R"({"model_type": "olmo3", "layer_types": ["full_attention"]})", "layer_types"},
           {R"({"model_type": "olmo3", "rope_parameters": {"rope_theta": 5}})", "rope_parameters"},
           {R"({"model_type": "phi3", "rope_scaling": {"type": "longrope", "short_factor": [1]}})",
            "short_factor"},
           {R"({"model_type": "phi3", "partial_rotary_factor": 0.01})", "partial_rotary_factor"},
           {R"({"model_type": "llama", "partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2}})", "rope_type"},
           {R"({"model_type": "llama", "rope_scaling": {"rope_type": "linear"}})", "factor"},
           {R"({"model_type": "llama", "num_hidden_layers": 2000000000})", "num_hidden_layers"},
           {R"({"model_type": "smollm3", "no_rope_layers": [1]})", "no_rope_layers"},
           {R"({"model_type": "granite", "logits_scaling": 0})", "logits_scaling"},
           {R"({"model_type": "mixtral", "router_jitter_noise": 0.01})", "router_jitter_noise"},
           {R"({"model_type": "mixtral", "num_experts_per_tok": 9})", "num_experts_per_tok"},
           {R"({"model_type": "olmoe", "clip_qkv": 8})", "clip_qkv"},
           {R"({"model_type": "qwen3_moe", "num_experts": 16, "num_local_experts": 32})",
            "num_local_experts"},
           {R"({"model_type": "qwen3_moe", "num_experts": 2000})", "num_experts"},
           {R"({"model_type": "qwen2_moe", "mlp_only_layers": ["0"]})", "mlp_only_layers"},
           {R"({"model_type": "glm4_moe", "head_dim": 128, "n_group": 3})", "n_group"},
           {R"({"model_type": "glm4_moe", "head_dim": 128, "n_group": 32})", "topk_group"},
       }) {
    EXPECT_THAT(ErrorOf(ParseHfConfig(nlohmann::json::parse(text))), HasSubstr(key)) << text;
  }
}

TEST(HfConfig, Gpt2KeysThatWeDoNotImplementAreRefused) {
  for (const auto& [key, value] : {std::pair<const char*, nlohmann::json>("activation_function", "gelu"),
                                   {"scale_attn_weights", false},
                                   {"scale_attn_by_inverse_layer_idx", true},
                                   {"n_head", 7}}) {
    EXPECT_THAT(ErrorOf(ParseHfConfig({{"model_type", "gpt2"}, {key, value}})), HasSubstr(key));
  }
}

}  // namespace
}  // namespace eagerpipe
