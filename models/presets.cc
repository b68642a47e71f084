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

std::vector<std::pair<std::string, ModelConfig>> Presets() {
  return {
      {"tiny", Llama(256, 128, 4, 4, 2, 384, 10000, 2048)},  // for text read as bytes
      {"smollm2-135m", Tied(Llama(49152, 576, 30, 9, 3, 1536, 100000, 8192))},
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
