#include "models/families/decoder.h"

#include <algorithm>

#include "kernels/op_arguments.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

MlpActivation ReadActivation(ConfigKeys& keys, const char* key) {
  const auto name = keys.Typed<std::string>(key, "silu");
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return MlpActivation::kGeGlu;
  if (name != "silu" && name != "swish")
    keys.Refuse(key, R"(only "silu" and "gelu_pytorch_tanh" are supported)");
  return MlpActivation::kSwiGlu;
}

void ReadHeads(ConfigKeys& keys, int hidden, AttentionSpec& attention) {
  attention.heads = keys.Size("num_attention_heads", kMaxHeads);
  attention.kv_heads = keys.Size("num_key_value_heads", kMaxHeads, attention.heads);
  attention.head_dim = keys.Size("head_dim", kMaxHeadDim, hidden / attention.heads);
  if (attention.heads % attention.kv_heads != 0) {
    keys.Fail(Invalid("num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)",
                      attention.heads, attention.kv_heads));
  }
}

std::vector<bool> ReadSlidingBlocks(ConfigKeys& keys, int blocks, const std::function<bool(int)>& slides) {
  const nlohmann::json types = keys.Typed("layer_types", nlohmann::json::array());
  const bool is_listed =
      std::ssize(types) == blocks && std::all_of(types.begin(), types.end(), [](const nlohmann::json& type) {
        return type == "sliding_attention" || type == "full_attention";
      });
  if (keys.Has("layer_types") && !is_listed) {
    keys.Fail(Invalid(
        R"(layer_types must say "sliding_attention" or "full_attention" for each of the %d layers)", blocks));
  }
  std::vector<bool> sliding(blocks);
  for (int block = 0; block < blocks; ++block)
    sliding[block] = is_listed ? types[block] == "sliding_attention" : slides(block);
  return sliding;
}

}  // namespace

void Decoder::Stack(ModelConfig& model, const std::function<void(int, AttentionSpec&)>& vary) const {
  model.AddLayer(embedding);
  for (int block = 0; block < blocks; ++block) {
    AttentionSpec varied = attention;
    if (vary) vary(block, varied);
    model.AddLayer(varied);
    model.AddLayer(moe && !dense_blocks.contains(block) ? LayerSpec(*moe) : mlp);
  }
  model.AddLayer(head);
}

Decoder ReadDecoder(ConfigKeys& keys, ModelConfig& model, const char* activation_key) {
  keys.Require("rope_interleaved", false);
  model.hidden = keys.Size("hidden_size", kMaxHiddenSize);
  model.max_positions = keys.Size("max_position_embeddings", kMaxPositions);
  model.has_dropout = keys.Number("attention_dropout", 0) != 0;
  if (keys.Has("pad_token_id")) {  // PyTorch counts a negative index from the end
    const int token = keys.Integer("pad_token_id", 0);
    model.padding_token = token < 0 && model.vocabulary > 0 ? token + model.vocabulary : token;
  }
  model.naming = {.block_prefix = "model.layers.", .derived_suffixes = {"rotary_emb.inv_freq"}};

  Decoder decoder{.blocks = keys.Size("num_hidden_layers", kMaxBlocks)};
  decoder.embedding.module = "model.embed_tokens";
  decoder.head.norm = {NormKind::kRms, keys.Positive("rms_norm_eps"), "model.norm"};
  decoder.head.module = "lm_head";
  decoder.attention.residual = {
      .pre_norm = decoder.NormNamed("input_layernorm"),
      .in = {.modules = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
      .out = {.modules = {"self_attn.o_proj"}}};
  ReadHeads(keys, model.hidden, decoder.attention);
  decoder.mlp = {.residual = {.pre_norm = decoder.NormNamed("post_attention_layernorm"),
                              .in = {.modules = {"mlp.gate_proj", "mlp.up_proj"}},
                              .out = {.modules = {"mlp.down_proj"}}},
                 .width = keys.Size("intermediate_size", kMaxMlpWidth),
                 .activation = ReadActivation(keys, activation_key)};
  return decoder;
}

void ReadAttentionBias(ConfigKeys& keys, Decoder& decoder) {
  ResidualSpec& residual = decoder.attention.residual;
  residual.in.has_bias = residual.out.has_bias = keys.Switch("attention_bias");
}

void ReadMlpBias(ConfigKeys& keys, Decoder& decoder) {
  decoder.mlp.residual.in.has_bias = decoder.mlp.residual.out.has_bias = keys.Switch("mlp_bias");
}

MoeSpec& ReadExperts(ConfigKeys& keys, const ExpertNames& names, Decoder& decoder) {
  constexpr const char* kOtherKey = "num_local_experts";
  const int experts =
      keys.Size(names.count_key, kMaxExperts, keys.Size(kOtherKey, kMaxExperts, names.default_count));
  if (keys.Integer(kOtherKey, experts) != experts)
    keys.Refuse(kOtherKey, absl::StrCat(names.count_key, " is ", experts));
  MoeSpec& moe = decoder.moe.emplace(decoder.mlp);
  moe.expert.width = keys.Size(names.width_key, kMaxMlpWidth);
  moe.expert.residual.in.modules = names.in;
  moe.expert.residual.out.modules = {names.out};
  moe.router = {{.experts = experts,
                 .top_k = keys.Size("num_experts_per_tok", std::min(experts, kMaxExpertsPerToken)),
                 .normalizes = keys.Switch("norm_topk_prob")},
                names.router};
  return moe;
}

MlpSpec SharedExpert(const Decoder& decoder, const std::string& module, int width) {
  return {.residual = {.in = {.modules = {module + ".gate_proj", module + ".up_proj"}},
                       .out = {.modules = {module + ".down_proj"}},
                       .scale = decoder.mlp.residual.scale},
          .width = width,
          .activation = decoder.mlp.activation};
}

void StackByLayerType(ConfigKeys& keys, const Decoder& decoder, int period, double default_sliding_theta,
                      ModelConfig& model) {
  const RopeByLayerType rope = ReadRopeByLayerType(keys, decoder.attention.head_dim, default_sliding_theta);
  const std::vector<bool> slides =
      ReadSlidingBlocks(keys, decoder.blocks, [&](int block) { return (block + 1) % period != 0; });
  decoder.Stack(model, [&](int block, AttentionSpec& attention) {
    attention.rope = slides[block] ? rope.sliding : rope.full;
    attention.window = slides[block] ? keys.Size("sliding_window", kMaxPositions) : 0;
  });
}

std::vector<int> ReadWindows(ConfigKeys& keys, int blocks, const std::function<bool(int)>& slides) {
  std::vector<int> windows(blocks);
  if (!keys.Has("sliding_window")) return windows;
  const int window = keys.Size("sliding_window", kMaxPositions);
  std::ranges::transform(ReadSlidingBlocks(keys, blocks, slides), windows.begin(),
                         [&](bool is_sliding) { return is_sliding ? window : 0; });
  return windows;
}

}  // namespace eagerpipe
