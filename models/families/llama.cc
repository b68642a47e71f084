#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribeLlama(ConfigKeys& keys, ModelConfig& model) {
  keys.Require("sliding_window", nullptr);
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  ReadMlpBias(keys, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  decoder.Stack(model);
}

nlohmann::json Llama2(int vocabulary, int hidden, int blocks, int heads, int kv_heads, int ffn,
                      int positions) {
  return With(Sizes(vocabulary, hidden, blocks, heads, kv_heads, ffn, positions), {{"rms_norm_eps", 1e-5}});
}

nlohmann::json Llama3(int hidden, int blocks, int heads, int ffn) {
  return With(Llama2(128256, hidden, blocks, heads, 8, ffn, 8192), {{"rope_theta", 5e5}});
}

nlohmann::json LongContext(nlohmann::json keys, double factor, bool tied) {
  return With(std::move(keys), {{"max_position_embeddings", 131072},
                                {"tie_word_embeddings", tied},
                                {"rope_scaling",
                                 {{"rope_type", "llama3"},
                                  {"factor", factor},
                                  {"low_freq_factor", 1.0},
                                  {"high_freq_factor", 4.0},
                                  {"original_max_position_embeddings", 8192}}}});
}

}  // namespace

Family LlamaFamily() {
  return {"llama",
          "LlamaForCausalLM",
          {{"vocab_size", 32000},
           {"hidden_size", 4096},
           {"num_hidden_layers", 32},
           {"num_attention_heads", 32},
           {"intermediate_size", 11008},
           {"max_position_embeddings", 2048},
           {"rms_norm_eps", 1e-6},
           {"rope_theta", 1e4}},
          DescribeLlama,
          {{"tiny", Llama2(256, 128, 4, 4, 2, 384, 2048)},  // for text read as bytes
           {"smollm2-135m",
            With(Llama2(49152, 576, 30, 9, 3, 1536, 8192),
                 {{"rope_theta", 1e5}, {"tie_word_embeddings", true}, {"initializer_range", 1.0 / 24}})},
           {"llama-1b", Llama3(2048, 16, 32, 8192)},
           {"llama-7b-8l", Llama2(32000, 4096, 8, 32, 32, 11008, 4096)},
           {"llama-2-7b", Llama2(32000, 4096, 32, 32, 32, 11008, 4096)},
           {"llama-2-13b", Llama2(32000, 5120, 40, 40, 40, 13824, 4096)},
           {"llama-3-8b", Llama3(4096, 32, 32, 14336)},
           {"llama-3-70b", Llama3(8192, 80, 64, 28672)},
           {"llama-3.1-8b", LongContext(Llama3(4096, 32, 32, 14336), 8, /*tied=*/false)},
           {"llama-3.1-70b", LongContext(Llama3(8192, 80, 64, 28672), 8, /*tied=*/false)},
           {"llama-3.2-1b", LongContext(Llama3(2048, 16, 32, 8192), 32, /*tied=*/true)},
           {"llama-3.2-3b", LongContext(Llama3(3072, 28, 24, 8192), 32, /*tied=*/true)}}};
}

}  // namespace eagerpipe
