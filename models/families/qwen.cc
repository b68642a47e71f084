#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

std::function<bool(int)> PastMaxWindowLayers(ConfigKeys& keys) {
  return [&keys](int block) { return block >= keys.Integer("max_window_layers", 28); };
}

void StackQwen(ConfigKeys& keys, Decoder& decoder, ModelConfig& model,
               const std::function<bool(int)>& slides) {
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  std::vector<int> windows(decoder.blocks);
  if (keys.Switch("use_sliding_window")) windows = ReadWindows(keys, decoder.blocks, slides);
  decoder.Stack(model, [&](int block, AttentionSpec& attention) { attention.window = windows[block]; });
}

void DescribeQwen2(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  decoder.attention.residual.in.has_bias = true;
  StackQwen(keys, decoder, model, PastMaxWindowLayers(keys));
}

Decoder ReadQwen3Decoder(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  decoder.attention.query_norm = decoder.NormNamed("self_attn.q_norm");
  decoder.attention.key_norm = decoder.NormNamed("self_attn.k_norm");
  return decoder;
}

void DescribeQwen3(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadQwen3Decoder(keys, model);
  StackQwen(keys, decoder, model, PastMaxWindowLayers(keys));
}

MoeSpec& ReadQwenExperts(ConfigKeys& keys, int default_count, Decoder& decoder) {
  const int period = keys.Size("decoder_sparse_step", kMaxBlocks, 1);
  const nlohmann::json dense = keys.Typed("mlp_only_layers", nlohmann::json::array());
  if (!std::all_of(dense.begin(), dense.end(),
                   [](const nlohmann::json& block) { return block.is_number_integer(); }))
    keys.Refuse("mlp_only_layers", "it must list the numbers of layers");
  for (int block = 0; block < decoder.blocks; ++block) {
    if ((block + 1) % period != 0 || std::count(dense.begin(), dense.end(), block) > 0)
      decoder.dense_blocks.insert(block);
  }
  return ReadExperts(keys, {"num_experts", default_count, "moe_intermediate_size"}, decoder);
}

void DescribeQwen2Moe(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  decoder.attention.residual.in.has_bias = keys.Typed("qkv_bias", true);
  MoeSpec& moe = ReadQwenExperts(keys, 60, decoder);
  moe.shared =
      SharedExpert(decoder, "mlp.shared_expert", keys.Size("shared_expert_intermediate_size", kMaxMlpWidth));
  moe.shared_gate = "mlp.shared_expert_gate";
  StackQwen(keys, decoder, model,
            [&](int block) { return block % 2 == 0 && !PastMaxWindowLayers(keys)(block); });
}

void DescribeQwen3Moe(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadQwen3Decoder(keys, model);
  ReadQwenExperts(keys, 128, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  if (keys.Switch("use_sliding_window") && keys.Has("sliding_window"))
    decoder.attention.window = keys.Size("sliding_window", kMaxPositions);
  decoder.Stack(model);
}

nlohmann::json QwenDefaults() {
  return With(Sizes(151936, 4096, 32, 32, 32, 22016, 32768),
              {{"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"sliding_window", 4096}});
}

nlohmann::json Qwen(nlohmann::json sizes, bool tied) {
  return With(std::move(sizes),
              {{"rope_theta", 1e6}, {"tie_word_embeddings", tied}, {"sliding_window", nullptr}});
}

nlohmann::json Qwen3Moe(nlohmann::json sizes, int expert_width) {
  return With(Qwen(std::move(sizes), /*tied=*/false), {{"head_dim", 128},
                                                       {"num_experts", 128},
                                                       {"moe_intermediate_size", expert_width},
                                                       {"norm_topk_prob", true}});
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

Family Qwen2MoeFamily() {
  return {"qwen2_moe",
          "Qwen2MoeForCausalLM",
          With(With(QwenDefaults(), Sizes(151936, 2048, 24, 16, 16, 5632, 32768)),
               {{"moe_intermediate_size", 1408},
                {"shared_expert_intermediate_size", 5632},
                {"num_experts_per_tok", 4}}),
          DescribeQwen2Moe,
          {{"qwen1.5-moe-a2.7b",
            Qwen({{"max_position_embeddings", 8192}, {"num_experts", 60}}, /*tied=*/false)}}};
}

Family Qwen3MoeFamily() {
  return {"qwen3_moe",
          "Qwen3MoeForCausalLM",
          With(With(QwenDefaults(), Sizes(151936, 2048, 24, 32, 4, 6144, 32768)),
               {{"moe_intermediate_size", 768}, {"num_experts_per_tok", 8}}),
          DescribeQwen3Moe,
          {{"qwen3-30b-a3b", Qwen3Moe(Sizes(151936, 2048, 48, 32, 4, 6144, 40960), 768)},
           {"qwen3-30b-a3b-4l", Qwen3Moe(Sizes(151936, 2048, 4, 32, 4, 6144, 40960), 768)},
           {"qwen3-235b-a22b", Qwen3Moe(Sizes(151936, 4096, 94, 64, 4, 12288, 40960), 1536)}}};
}

}  // namespace eagerpipe
