#include <cmath>

#include "kernels/op_arguments.h"
#include "models/families/decoder.h"
#include "models/families/registry.h"

namespace eagerpipe {
namespace {

constexpr std::array kGpt2Dropouts = {"resid_pdrop", "embd_pdrop", "attn_pdrop"};

void DescribeGpt2(ConfigKeys& keys, ModelConfig& model) {
  if (keys.Typed<std::string>("activation_function", "") != "gelu_pytorch_tanh")
    keys.Require("activation_function", "gelu_new");
  keys.Require("scale_attn_weights", true);
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) keys.Require(key, false);
  const auto size = [&](const char* usual_key, const char* own_key, int limit) {
    return keys.Size(keys.Has(usual_key) ? usual_key : own_key, limit);
  };
  model.hidden = size("hidden_size", "n_embd", kMaxHiddenSize);
  model.max_positions = size("max_position_embeddings", "n_positions", kMaxPositions);
  for (const char* key : kGpt2Dropouts) model.has_dropout |= keys.Number(key, 0.1) != 0;
  model.naming = {.block_prefix = "transformer.h.",
                  .other_prefixes = {{"transformer.", ""}},
                  .derived_suffixes = {".attn.bias", ".attn.masked_bias"}};

  Decoder decoder{.blocks = size("num_hidden_layers", "n_layer", kMaxBlocks)};
  decoder.embedding = {.module = "transformer.wte", .positions_module = "transformer.wpe"};
  decoder.head.norm = {NormKind::kLayerNorm, keys.Positive("layer_norm_epsilon"), "transformer.ln_f"};
  decoder.head.module = "lm_head";
  // What is added to the residual stream starts smaller, so that its variance does not grow with depth.
  const float shrink = std::sqrt(2 * static_cast<float>(decoder.blocks));
  const auto residual = [&](const char* norm, const char* in, const char* out) {
    return ResidualSpec{.pre_norm = decoder.NormNamed(norm),
                        .in = {{in}, /*has_bias=*/true, /*stored_transposed=*/true},
                        .out = {{out}, /*has_bias=*/true, /*stored_transposed=*/true, shrink}};
  };
  const int heads = size("num_attention_heads", "n_head", kMaxHeads);
  if (model.hidden % heads != 0) keys.Refuse("n_head", "it must divide n_embd");
  decoder.attention = {residual("ln_1", "attn.c_attn", "attn.c_proj"), heads, heads, model.hidden / heads};
  if (decoder.attention.head_dim > kMaxHeadDim)
    keys.Refuse("n_head", absl::StrCat("a head can have at most ", kMaxHeadDim, " values"));
  decoder.mlp = {residual("ln_2", "mlp.c_fc", "mlp.c_proj"),
                 keys.Size("n_inner", kMaxMlpWidth, 4 * model.hidden), MlpActivation::kGelu};
  decoder.Stack(model);
}

nlohmann::json Gpt2(int hidden, int blocks) {
  nlohmann::json keys = {{"n_embd", hidden}, {"n_layer", blocks}, {"n_head", hidden / 64}};
  keys["n_ctx"] = 1024;  // GGUF converters read this one
  for (const char* key : kGpt2Dropouts) keys[key] = 0.0;
  return keys;
}

}  // namespace

Family Gpt2Family() {
  return {"gpt2",
          "GPT2LMHeadModel",
          {{"vocab_size", 50257},
           {"n_embd", 768},
           {"n_layer", 12},
           {"n_head", 12},
           {"n_positions", 1024},
           {"layer_norm_epsilon", 1e-5},
           {"tie_word_embeddings", true}},
          DescribeGpt2,
          {{"gpt2", Gpt2(768, 12)},
           {"gpt2-medium", Gpt2(1024, 24)},
           {"gpt2-large", Gpt2(1280, 36)},
           {"gpt2-xl", Gpt2(1600, 48)}}};
}

}  // namespace eagerpipe
