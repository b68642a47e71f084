#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "models/families/family.h"

namespace eagerpipe {

inline constexpr int kMaxBlocks = 1024, kMaxHeads = 1024, kMaxMlpWidth = 1 << 20, kMaxPositions = 1 << 30;

// The layers of a decoder-only transformer, which a family changes before it stacks them.
struct Decoder {
  int blocks = 0;
  EmbeddingSpec embedding;
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<MoeSpec> moe;  // in the MLP's place, but for `dense_blocks`
  std::set<int> dense_blocks;
  HeadSpec head;

  // A norm like the head's, under another name.
  NormSpec NormNamed(const char* module) const { return {head.norm.kind, head.norm.epsilon, module}; }

  // `vary` may change a block's copy of `attention`.
  void Stack(ModelConfig& model, const std::function<void(int block, AttentionSpec&)>& vary = nullptr) const;
};

// Llama's layers and names, which most families start from: pre-norms, grouped-query attention and a gated
// MLP, with no bias, no window and no RoPE yet.
Decoder ReadDecoder(ConfigKeys& keys, ModelConfig& model, const char* activation_key = "hidden_act");

// attention_bias and mlp_bias: on all the projections of that layer.
void ReadAttentionBias(ConfigKeys& keys, Decoder& decoder);
void ReadMlpBias(ConfigKeys& keys, Decoder& decoder);

// How a family's config and tensors name its routed experts.
struct ExpertNames {
  const char* count_key;  // num_local_experts is another name for it
  int default_count;
  const char* width_key;
  const char* router = "mlp.gate";
  std::vector<std::string> in = {"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"};
  const char* out = "mlp.experts.{}.down_proj";
};

// Experts like `decoder.mlp`, under a softmax router that normalises its weights if norm_topk_prob.
MoeSpec& ReadExperts(ConfigKeys& keys, const ExpertNames& names, Decoder& decoder);

// An expert like `decoder.mlp`, inside `module`.
MlpSpec SharedExpert(const Decoder& decoder, const std::string& module, int width);

// Stacks a decoder whose windowed and full blocks each have their own RoPE. Without layer_types, the last of
// every `period` blocks is full.
void StackByLayerType(ConfigKeys& keys, const Decoder& decoder, int period, double default_sliding_theta,
                      ModelConfig& model);

// Each block's sliding_window, or 0: as layer_types says, or without that key as `slides` does. No block has
// one if sliding_window is null.
std::vector<int> ReadWindows(ConfigKeys& keys, int blocks, const std::function<bool(int block)>& slides);

}  // namespace eagerpipe
