#include "models/config.h"

#include <cmath>

#include "kernels/device/status.h"
#include "kernels/ops.h"

namespace eagerpipe {

LayerKind KindOfLayer(const ModelConfig& config, int layer) {
  if (layer == 0) return LayerKind::kEmbedding;
  if (layer == config.layers() - 1) return LayerKind::kHead;
  return layer % 2 == 1 ? LayerKind::kAttention : LayerKind::kMlp;
}

absl::Status CheckConfig(const ModelConfig& config) {
  struct Size {
    const char* key;
    int value, limit;
  };
  for (const Size& size : {Size{"vocab_size", config.vocabulary, 1 << 24},
                           {"hidden_size", config.hidden, kMaxHiddenSize},
                           {"num_hidden_layers", config.blocks, 1024},
                           {"num_attention_heads", config.heads, 1024},
                           {"num_key_value_heads", config.kv_heads, 1024},
                           {"head_dim", config.head_dim, kMaxHeadDim},
                           {"intermediate_size", config.ffn, 1 << 20},
                           {"max_position_embeddings", config.max_positions, 1 << 30}}) {
    if (size.value < 1 || size.value > size.limit) {
      return Invalid("%s is %d; it must be from 1 to %d", size.key, size.value, size.limit);
    }
  }
  if (config.heads % config.kv_heads != 0) {
    return Invalid("num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)", config.heads,
                   config.kv_heads);
  }
  if (config.head_dim % 2 != 0 && !config.is_gpt2())
    return Invalid("head_dim is %d; RoPE needs an even size", config.head_dim);
  if (config.norm_epsilon <= 0)
    return Invalid("rms_norm_eps is %g; it must be positive", config.norm_epsilon);
  if (config.rope_theta <= 0) return Invalid("rope_theta is %g; it must be positive", config.rope_theta);
  if (config.init_stddev < 0)
    return Invalid("initializer_range is %g; it cannot be negative", config.init_stddev);
  if (config.padding_token && (*config.padding_token < 0 || *config.padding_token >= config.vocabulary)) {
    return Invalid("pad_token_id is %d, outside the vocabulary of %d", *config.padding_token,
                   config.vocabulary);
  }
  const std::optional<RopeScaling>& scaling = config.rope_scaling;
  if (scaling && (scaling->factor <= 0 || scaling->low_freq_factor <= 0 || scaling->original_positions <= 0 ||
                  scaling->high_freq_factor <= scaling->low_freq_factor)) {
    return Invalid("RoPE scaling needs positive values, and high_freq_factor above low_freq_factor");
  }
  return absl::OkStatus();
}

absl::Status CheckSequence(const ModelConfig& config, int seq) {
  if (config.is_gpt2() && seq > config.max_positions) {
    return Invalid("--seq-length %d is past the model's %d learned positions", seq, config.max_positions);
  }
  if (seq > config.sliding_window.value_or(seq)) {
    return Invalid("sliding_window is %d, and a window shorter than --seq-length %d is not supported",
                   *config.sliding_window, seq);
  }
  return absl::OkStatus();
}

std::string Serialize(const ModelConfig& config) {
  const RopeScaling scaling = config.rope_scaling.value_or(RopeScaling());
  return absl::StrFormat(
      "vocabulary=%d hidden=%d blocks=%d heads=%d kv_heads=%d head_dim=%d ffn=%d tied=%d epsilon=%.17g "
      "theta=%.17g scaling=%.17g,%.17g,%.17g,%.17g init=%.17g padding=%d family=%d attention_bias=%d "
      "learned_positions=%d",
      config.vocabulary, config.hidden, config.blocks, config.heads, config.kv_heads, config.head_dim,
      config.ffn, config.tied_embeddings, config.norm_epsilon, config.rope_theta, scaling.factor,
      scaling.low_freq_factor, scaling.high_freq_factor, scaling.original_positions, config.init_stddev,
      config.padding_token.value_or(-1), static_cast<int>(config.family), config.attention_bias,
      config.is_gpt2() ? config.max_positions : 0);
}

}  // namespace eagerpipe
