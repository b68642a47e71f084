#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace eagerpipe {

// Llama 3's stretch of the low RoPE frequencies.
struct RopeScaling {
  double factor = 1, low_freq_factor = 1, high_freq_factor = 1, original_positions = 0;
};

enum class Family : uint8_t { kLlama, kMistral, kQwen2, kQwen3, kGpt2 };

struct ModelConfig {
  int vocabulary = 0, hidden = 0, blocks = 0, heads = 0, kv_heads = 0, head_dim = 0, ffn = 0;
  int max_positions = 0;
  bool tied_embeddings = false;
  double norm_epsilon = 1e-5;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;
  double init_stddev = 0.02;
  std::optional<int> padding_token;  // its embedding gets no gradient from the inputs, as in transformers
  bool has_dropout = false;          // which is not applied

  Family family = Family::kLlama;
  bool attention_bias = false;        // Llama's and Qwen3's key; other families are fixed
  std::optional<int> sliding_window;  // not implemented, so sequences must fit inside it

  // GPT-2 has LayerNorm, a plain GELU MLP, learned positions, and a bias on everything but the head.
  bool is_gpt2() const { return family == Family::kGpt2; }
  bool has_out_bias() const { return attention_bias || is_gpt2(); }
  bool has_qkv_bias() const { return has_out_bias() || family == Family::kQwen2; }
  bool has_head_norm() const { return family == Family::kQwen3; }
  int64_t mlp_width() const { return int64_t{ffn} * (is_gpt2() ? 1 : 2); }

  // The layer list: the embedding, each block's attention and MLP, then the head.
  int layers() const { return 2 * blocks + 2; }
};

enum class LayerKind : uint8_t { kEmbedding, kAttention, kMlp, kHead };

LayerKind KindOfLayer(const ModelConfig& config, int layer);

// Of an attention or MLP layer.
inline int BlockOfLayer(int layer) { return (layer - 1) / 2; }

// Refuses sizes that do not fit together or pass a limit, naming their keys in config.json.
absl::Status CheckConfig(const ModelConfig& config);

// Refuses a sequence that the model cannot run exactly.
absl::Status CheckSequence(const ModelConfig& config, int seq);

// Every field, so that ranks can compare their models.
std::string Serialize(const ModelConfig& config);

// `name` ignores case.
std::optional<ModelConfig> FindPreset(const std::string& name);
std::vector<std::string> PresetNames();

}  // namespace eagerpipe
