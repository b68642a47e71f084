#include <nlohmann/json.hpp>

#include "models/hf_config.h"
#include "tests/support/checks.h"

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
  for (const std::string& name : PresetNames()) configs.push_back(FindPreset(name).value());
  for (const ModelConfig& config : configs) {
    const ModelConfig again = ParseHfConfig(HfConfigOf(config)).value();
    EXPECT_EQ(Serialize(again), Serialize(config));
    EXPECT_EQ(again.sliding_window, config.sliding_window);
  }
}

TEST(HfConfig, AWindowCountsOnlyWhereTransformersUsesIt) {
  const auto error = [](const char* text, int seq) {
    return ErrorOf(CheckSequence(ConfigFromText(text), seq));
  };
  EXPECT_EQ(error(R"({"model_type": "mistral"})", 4096), "");
  EXPECT_THAT(error(R"({"model_type": "mistral"})", 4097), HasSubstr("sliding_window is 4096"));
  EXPECT_EQ(error(R"({"model_type": "mistral", "sliding_window": null})", 9000), "");
  EXPECT_EQ(error(R"({"model_type": "qwen2", "sliding_window": 8})", 9), "");
  EXPECT_EQ(
      error(
          R"({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": true, "max_window_layers": 32})",
          9),
      "");
  EXPECT_THAT(error(R"({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": true})", 9),
              HasSubstr("sliding_window is 8"));
  EXPECT_THAT(error(R"({"model_type": "gpt2"})", 1025), HasSubstr("1024 learned positions"));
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
