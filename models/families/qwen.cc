#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void StackQwen(ConfigKeys& keys, Decoder& decoder, ModelConfig& model) {
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  std::vector<int> windows(decoder.blocks);
  if (keys.Switch("use_sliding_window")) {
    const int first = keys.Integer("max_window_layers", 28);
    windows = ReadWindows(keys, decoder.blocks, [&](int block) { return block >= first; });
  }
  decoder.Stack(model, [&](int block, AttentionSpec& attention) { attention.window = windows[block]; });
}

void DescribeQwen2(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  decoder.attention.residual.in.has_bias = true;
  StackQwen(keys, decoder, model);
}

void DescribeQwen3(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  decoder.attention.query_norm = decoder.NormNamed("self_attn.q_norm");
  decoder.attention.key_norm = decoder.NormNamed("self_attn.k_norm");
  StackQwen(keys, decoder, model);
}

nlohmann::json QwenDefaults() {
  return With(Sizes(151936, 4096, 32, 32, 32, 22016, 32768),
              {{"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"sliding_window", 4096}});
}

nlohmann::json Qwen(nlohmann::json sizes, bool tied) {
  return With(std::move(sizes),
              {{"rope_theta", 1e6}, {"tie_word_embeddings", tied}, {"sliding_window", nullptr}});
}

}  // namespace

Family Qwen2Family() {
  const nlohmann::json::object_t large = {{"rms_norm_eps", 1e-5}};
  return {
      "qwen2",
      "Qwen2ForCausalLM",
      QwenDefaults(),
      DescribeQwen2,
      {{"qwen2.5-0.5b", Qwen(Sizes(151936, 896, 24, 14, 2, 4864, 32768), /*tied=*/true)},
       {"qwen2.5-1.5b", Qwen(Sizes(151936, 1536, 28, 12, 2, 8960, 131072), /*tied=*/true)},
       {"qwen2.5-3b", Qwen(Sizes(151936, 2048, 36, 16, 2, 11008, 32768), /*tied=*/true)},
       {"qwen2.5-7b", Qwen(Sizes(152064, 3584, 28, 28, 4, 18944, 131072), /*tied=*/false)},
       {"qwen2.5-14b", Qwen(With(Sizes(152064, 5120, 48, 40, 8, 13824, 131072), large), /*tied=*/false)},
       {"qwen2.5-32b", Qwen(With(Sizes(152064, 5120, 64, 40, 8, 27648, 131072), large), /*tied=*/false)}}};
}

Family Qwen3Family() {
  return {"qwen3",
          "Qwen3ForCausalLM",
          With(QwenDefaults(), {{"head_dim", 128}}),
          DescribeQwen3,
          {{"qwen3-0.6b", Qwen(Sizes(151936, 1024, 28, 16, 8, 3072, 40960), /*tied=*/true)},
           {"qwen3-1.7b", Qwen(Sizes(151936, 2048, 28, 16, 8, 6144, 40960), /*tied=*/true)},
           {"qwen3-4b", Qwen(Sizes(151936, 2560, 36, 32, 8, 9728, 40960), /*tied=*/true)},
           {"qwen3-8b", Qwen(Sizes(151936, 4096, 36, 32, 8, 12288, 40960), /*tied=*/false)},
           {"qwen3-14b", Qwen(Sizes(151936, 5120, 40, 40, 8, 17408, 40960), /*tied=*/false)},
           {"qwen3-32b", Qwen(Sizes(151936, 5120, 64, 64, 8, 25600, 40960), /*tied=*/false)}}};
}

}  // namespace eagerpipe
