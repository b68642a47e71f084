#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace eagerpipe {

// A model in Megatron-LM's terms: each member is its flag of that name, with words in lower case.
struct MegatronShape {
  std::optional<int> num_layers, hidden_size, ffn_hidden_size;
  std::optional<int> num_attention_heads, num_query_groups, kv_channels;
  std::optional<bool> group_query_attention, qk_layernorm;
  std::optional<std::string> window_size;

  std::optional<bool> swiglu, disable_bias_linear, add_qkv_bias;
  std::optional<std::string> normalization;
  std::optional<double> norm_epsilon, init_method_std;

  std::optional<int> num_experts, moe_router_topk, moe_ffn_hidden_size;
  std::optional<bool> moe_router_pre_softmax;

  std::optional<std::string> position_embedding_type;
  std::optional<int> max_position_embeddings;
  std::optional<double> rotary_base, rotary_percent, rope_scaling_factor, rotary_seq_len_interpolation_factor;
  std::optional<bool> use_rope_scaling;

  std::optional<int> vocab_size, make_vocab_size_divisible_by, padded_vocab_size;
  std::optional<bool> untie_embeddings_and_output_weights;
};

}  // namespace eagerpipe
