#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribeMistral(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  const std::vector<int> windows = ReadWindows(keys, decoder.blocks, [](int) { return true; });
  decoder.Stack(model, [&](int block, AttentionSpec& attention) { attention.window = windows[block]; });
}

void DescribeMixtral(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  keys.Require("router_jitter_noise", 0);
  const ExpertNames names{"num_experts",
                          8,
                          "intermediate_size",
                          "block_sparse_moe.gate",
                          {"block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"},
                          "block_sparse_moe.experts.{}.w2"};
  ReadExperts(keys, names, decoder).router.shape.normalizes = true;
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  if (keys.Has("sliding_window")) decoder.attention.window = keys.Size("sliding_window", kMaxPositions);
  decoder.Stack(model);
}

}  // namespace

Family MistralFamily() {
  return {"mistral",
          "MistralForCausalLM",
          With(Sizes(32000, 4096, 32, 32, 8, 14336, 131072),
               {{"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"sliding_window", 4096}}),
          DescribeMistral,
          {{"mistral-7b", With(Sizes(32768, 4096, 32, 32, 8, 14336, 32768),
                               {{"rms_norm_eps", 1e-5}, {"rope_theta", 1e6}, {"sliding_window", nullptr}})}}};
}

Family MixtralFamily() {
  const nlohmann::json::object_t experts = {{"num_local_experts", 8}};
  return {"mixtral",
          "MixtralForCausalLM",
          With(Sizes(32000, 4096, 32, 32, 8, 14336, 131072),
               {{"rms_norm_eps", 1e-5}, {"rope_theta", 1e6}, {"num_experts_per_tok", 2}}),
          DescribeMixtral,
          {{"mixtral-8x7b", With(Sizes(32000, 4096, 32, 32, 8, 14336, 32768), experts)},
           {"mixtral-8x22b", With(Sizes(32000, 6144, 56, 48, 8, 16384, 65536), experts)}}};
}

}  // namespace eagerpipe
