#include <utility>

#include "absl/strings/match.h"
#include "models/config.h"

namespace eagerpipe {
namespace {

ModelConfig Llama(int vocabulary, int hidden, int blocks, int heads, int kv_heads, int ffn, double rope_theta,
                  int max_positions) {
  return {.vocabulary = vocabulary,
          .hidden = hidden,
          .blocks = blocks,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = hidden / heads,
          .ffn = ffn,
          .max_positions = max_positions,
          .rope_theta = rope_theta};
}

ModelConfig Llama3(int hidden, int blocks, int heads, int ffn) {
  return Llama(128256, hidden, blocks, heads, 8, ffn, 500000, 8192);
}

ModelConfig LongContext(ModelConfig config, double factor) {
  config.rope_scaling = {factor, 1, 4, static_cast<double>(std::exchange(config.max_positions, 131072))};
  return config;
}

ModelConfig Tied(ModelConfig config) {
  config.tied_embeddings = true;
  return config;
}

ModelConfig SmolLm2() {
  ModelConfig config = Tied(Llama(49152, 576, 30, 9, 3, 1536, 100000, 8192));
  config.init_stddev = 1.0 / 24;
  return config;
}

ModelConfig Mistral7B() {
  ModelConfig config = Llama(32768, 4096, 32, 32, 8, 14336, 1e6, 32768);
  config.family = Family::kMistral;
  return config;
}

ModelConfig Qwen2(int vocabulary, int hidden, int blocks, int heads, int kv_heads, int ffn,
                  int max_positions) {
  ModelConfig config = Llama(vocabulary, hidden, blocks, heads, kv_heads, ffn, 1e6, max_positions);
  config.family = Family::kQwen2;
  config.norm_epsilon = 1e-6;
  return config;
}

ModelConfig Qwen3(int hidden, int blocks, int heads, int ffn) {
  ModelConfig config = Qwen2(151936, hidden, blocks, heads, 8, ffn, 40960);
  config.family = Family::kQwen3;
  config.head_dim = 128;
  return config;
}

ModelConfig Gpt2(int hidden, int blocks) {
  ModelConfig config = Tied(Llama(50257, hidden, blocks, hidden / 64, hidden / 64, 4 * hidden, 10000, 1024));
  config.family = Family::kGpt2;
  return config;
}

std::vector<std::pair<std::string, ModelConfig>> Presets() {
  return {
      {"tiny", Llama(256, 128, 4, 4, 2, 384, 10000, 2048)},  // for text read as bytes
      {"smollm2-135m", SmolLm2()},
      {"llama-1b", Llama3(2048, 16, 32, 8192)},
      {"llama-7b-8l", Llama(32000, 4096, 8, 32, 32, 11008, 10000, 4096)},
      {"llama-2-7b", Llama(32000, 4096, 32, 32, 32, 11008, 10000, 4096)},
      {"llama-2-13b", Llama(32000, 5120, 40, 40, 40, 13824, 10000, 4096)},
      {"llama-3-8b", Llama3(4096, 32, 32, 14336)},
      {"llama-3-70b", Llama3(8192, 80, 64, 28672)},
      {"llama-3.1-8b", LongContext(Llama3(4096, 32, 32, 14336), 8)},
      {"llama-3.1-70b", LongContext(Llama3(8192, 80, 64, 28672), 8)},
      {"llama-3.2-1b", Tied(LongContext(Llama3(2048, 16, 32, 8192), 32))},
      {"llama-3.2-3b", Tied(LongContext(Llama3(3072, 28, 24, 8192), 32))},
      {"mistral-7b", Mistral7B()},
      {"qwen2.5-0.5b", Tied(Qwen2(151936, 896, 24, 14, 2, 4864, 32768))},
      {"qwen2.5-1.5b", Tied(Qwen2(151936, 1536, 28, 12, 2, 8960, 131072))},
      {"qwen2.5-3b", Tied(Qwen2(151936, 2048, 36, 16, 2, 11008, 32768))},
      {"qwen2.5-7b", Qwen2(152064, 3584, 28, 28, 4, 18944, 131072)},
      {"qwen3-0.6b", Tied(Qwen3(1024, 28, 16, 3072))},
      {"qwen3-1.7b", Tied(Qwen3(2048, 28, 16, 6144))},
      {"qwen3-4b", Tied(Qwen3(2560, 36, 32, 9728))},
      {"qwen3-8b", Qwen3(4096, 36, 32, 12288)},
      {"gpt2", Gpt2(768, 12)},
      {"gpt2-medium", Gpt2(1024, 24)},
      {"gpt2-large", Gpt2(1280, 36)},
      {"gpt2-xl", Gpt2(1600, 48)},
  };
}

}  // namespace

std::optional<ModelConfig> FindPreset(const std::string& name) {
  for (const auto& [preset, config] : Presets()) {
    if (absl::EqualsIgnoreCase(preset, name)) return config;
  }
  return std::nullopt;
}

std::vector<std::string> PresetNames() {
  std::vector<std::string> names;
  for (const auto& [name, config] : Presets()) names.push_back(name);
  return names;
}

}  // namespace eagerpipe
