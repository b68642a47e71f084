#include "models/families/megatron_models.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "models/families/family.h"
#include "models/families/hf_config.h"
#include "models/families/registry.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Megatron-LM counts the keys to the left and to the right of a query, and transformers the query's own too.
std::optional<int> KeysInWindow(const std::string& window_size) {
  const std::vector<std::string> sides =
      absl::StrSplit(window_size, absl::ByAnyChar("(), "), absl::SkipEmpty());
  int left = 0;
  if (sides.size() != 2 || !absl::SimpleAtoi(sides[0], &left) || left < -1 || left >= 1 << 30 ||
      sides[1] != "0")
    return std::nullopt;
  return left + 1;
}

nlohmann::json RopeScalingOf(const MegatronShape& shape) {
  if (*shape.use_rope_scaling) {
    return {{"rope_type", "llama3"},
            {"factor", *shape.rope_scaling_factor},
            {"low_freq_factor", 1.0},
            {"high_freq_factor", 4.0},
            {"original_max_position_embeddings", 8192}};
  }
  if (*shape.rotary_seq_len_interpolation_factor == 1) return nullptr;
  return {{"rope_type", "linear"}, {"factor", *shape.rotary_seq_len_interpolation_factor}};
}

// By model_type, the plainest first.
std::vector<std::pair<std::string, nlohmann::json>> KeysOfFamilies(const MegatronShape& shape) {
  const nlohmann::json gpt2 = {{"vocab_size", *shape.padded_vocab_size},
                               {"n_embd", *shape.hidden_size},
                               {"n_layer", *shape.num_layers},
                               {"n_head", *shape.num_attention_heads},
                               {"n_inner", *shape.ffn_hidden_size},
                               {"n_positions", *shape.max_position_embeddings},
                               {"n_ctx", *shape.max_position_embeddings},
                               {"layer_norm_epsilon", *shape.norm_epsilon},
                               {"resid_pdrop", 0.0},
                               {"embd_pdrop", 0.0},
                               {"attn_pdrop", 0.0}};
  const nlohmann::json llama =
      With(Sizes(*shape.padded_vocab_size, *shape.hidden_size, *shape.num_layers, *shape.num_attention_heads,
                 *shape.num_query_groups, *shape.ffn_hidden_size, *shape.max_position_embeddings),
           {{"head_dim", *shape.kv_channels},
            {"rms_norm_eps", *shape.norm_epsilon},
            {"rope_theta", *shape.rotary_base},
            {"rope_scaling", RopeScalingOf(shape)}});
  const int window = *KeysInWindow(*shape.window_size);
  const nlohmann::json mistral =
      With(llama, {{"sliding_window", window > 0 ? nlohmann::json(window) : nlohmann::json()}});
  const nlohmann::json qwen = With(mistral, {{"use_sliding_window", window > 0}, {"max_window_layers", 0}});
  if (*shape.num_experts > 0) {
    const nlohmann::json::object_t experts = {{"num_experts_per_tok", *shape.moe_router_topk},
                                              {"moe_intermediate_size", *shape.moe_ffn_hidden_size},
                                              {"norm_topk_prob", !*shape.moe_router_pre_softmax}};
    return {{"mixtral", With(mistral, {{"num_local_experts", *shape.num_experts},
                                       {"num_experts_per_tok", *shape.moe_router_topk},
                                       {"intermediate_size", *shape.moe_ffn_hidden_size}})},
            {"qwen3_moe", With(With(qwen, experts), {{"num_experts", *shape.num_experts}})}};
  }
  const bool has_bias = !*shape.disable_bias_linear;
  return {{"llama", With(llama, {{"attention_bias", has_bias}, {"mlp_bias", has_bias}})},
          {"gpt2", gpt2},
          {"mistral", mistral},
          {"qwen2", qwen},
          {"qwen3", qwen},
          {"phi3", With(mistral, {{"partial_rotary_factor", *shape.rotary_percent},
                                  {"rope_scaling", nullptr},
                                  {"original_max_position_embeddings", *shape.max_position_embeddings},
                                  {"pad_token_id", nullptr}})}};
}

// No config.json can say this, and none needs to: only the first weights depend on it.
void ShrinkResidualOutputs(ModelConfig& model) {
  const float shrink = std::sqrt(2 * static_cast<float>(model.blocks()));
  for (LayerSpec& spec : model.specs) {
    if (auto* attention = std::get_if<AttentionSpec>(&spec)) attention->residual.out.init_divisor = shrink;
    if (auto* mlp = std::get_if<MlpSpec>(&spec)) mlp->residual.out.init_divisor = shrink;
    if (auto* moe = std::get_if<MoeSpec>(&spec)) moe->expert.residual.out.init_divisor = shrink;
  }
}

// Null if there is none.
template <typename Spec>
const Spec* FirstSpec(const ModelConfig& model) {
  for (const LayerSpec& spec : model.specs) {
    if (const auto* typed = std::get_if<Spec>(&spec)) return typed;
  }
  return nullptr;
}

void TakeRope(const ModelConfig& model, const AttentionSpec& attention, MegatronShape& shape) {
  const RopeSpec& rope = *attention.rope;
  shape.position_embedding_type = "rope";
  shape.rotary_base = rope.theta;
  if (static_cast<int>(attention.head_dim * shape.rotary_percent.value_or(0)) != rope.width())
    shape.rotary_percent = static_cast<double>(rope.width()) / attention.head_dim;
  const auto factor = [&] {
    return HfConfigOf(model).value(nlohmann::json::json_pointer("/rope_scaling/factor"), 1.0);
  };
  shape.use_rope_scaling = rope.scaling == "llama3";
  if (*shape.use_rope_scaling) shape.rope_scaling_factor = factor();
  shape.rotary_seq_len_interpolation_factor = rope.scaling == "linear" ? factor() : 1;
}

}  // namespace

absl::StatusOr<MegatronShape> WithMegatronDefaults(MegatronShape shape) {
  const auto fill = [](auto& member, const auto& otherwise) {
    if (!member) member = otherwise;
  };
  const int hidden = *shape.hidden_size, heads = *shape.num_attention_heads;
  if (!shape.kv_channels && hidden % heads != 0)
    return Invalid("--num-attention-heads %d does not divide --hidden-size %d", heads, hidden);
  fill(shape.kv_channels, hidden / heads);
  fill(shape.num_query_groups, heads);
  if (heads % *shape.num_query_groups != 0) {
    return Invalid("--num-query-groups %d does not divide --num-attention-heads %d", *shape.num_query_groups,
                   heads);
  }
  fill(shape.window_size, "-1,0");
  if (!KeysInWindow(*shape.window_size))
    return Invalid("--window-size '%s': expected LEFT,0, as in 4095,0", *shape.window_size);

  for (std::optional<bool>* off :
       {&shape.qk_layernorm, &shape.swiglu, &shape.disable_bias_linear, &shape.use_rope_scaling,
        &shape.moe_router_pre_softmax, &shape.untie_embeddings_and_output_weights})
    fill(*off, false);
  shape.add_qkv_bias = shape.add_qkv_bias.value_or(false) || !*shape.disable_bias_linear;
  fill(shape.ffn_hidden_size, *shape.swiglu ? 8 * hidden / 3 / 64 * 64 : 4 * hidden);
  fill(shape.num_experts, 0);
  fill(shape.moe_router_topk, 2);
  fill(shape.moe_ffn_hidden_size, *shape.ffn_hidden_size);
  if (*shape.num_experts > 0 && *shape.moe_router_topk > *shape.num_experts)
    return Invalid("--moe-router-topk %d is more than --num-experts %d", *shape.moe_router_topk,
                   *shape.num_experts);
  fill(shape.normalization, "layernorm");
  fill(shape.norm_epsilon, 1e-5);
  fill(shape.init_method_std, 0.02);
  fill(shape.position_embedding_type, "learned_absolute");
  fill(shape.rotary_base, 1e4);
  fill(shape.rotary_percent, 1.0);
  fill(shape.rope_scaling_factor, 8.0);
  fill(shape.rotary_seq_len_interpolation_factor, 1.0);
  return shape;
}

absl::StatusOr<std::vector<ModelConfig>> ModelsNear(const MegatronShape& shape) {
  std::vector<ModelConfig> models;
  absl::Status first_error;
  for (const auto& [type, keys] : KeysOfFamilies(shape)) {
    absl::StatusOr<ModelConfig> model =
        ParseHfConfig(With(With(FindFamily(type)->defaults, keys),
                           {{"model_type", type},
                            {"initializer_range", *shape.init_method_std},
                            {"tie_word_embeddings", !*shape.untie_embeddings_and_output_weights}}));
    first_error.Update(model.status());
    if (model.ok()) ShrinkResidualOutputs(models.emplace_back(*std::move(model)));
  }
  if (models.empty()) return first_error;
  return models;
}

MegatronShape ShapeOf(const ModelConfig& model, MegatronShape asked) {
  const auto& attention = std::get<AttentionSpec>(model.SpecOf(1));
  const auto* dense = FirstSpec<MlpSpec>(model);
  const auto* moe = FirstSpec<MoeSpec>(model);
  const MlpSpec& mlp = dense != nullptr ? *dense : moe->expert;
  const NormSpec& norm = std::get<HeadSpec>(model.SpecOf(model.layers() - 1)).norm;
  MegatronShape shape = std::move(asked);
  shape.num_layers = model.blocks();
  shape.hidden_size = model.hidden;
  // Where all blocks have experts, it is only the default of their size.
  if (dense != nullptr || !shape.moe_ffn_hidden_size) shape.ffn_hidden_size = mlp.width;
  shape.num_experts = moe != nullptr ? moe->router.shape.experts : 0;
  if (moe != nullptr) {
    shape.moe_router_topk = moe->router.shape.top_k;
    shape.moe_ffn_hidden_size = moe->expert.width;
    shape.moe_router_pre_softmax = !moe->router.shape.normalizes;
  }
  shape.num_attention_heads = attention.heads;
  shape.num_query_groups = attention.kv_heads;
  shape.kv_channels = attention.head_dim;
  shape.qk_layernorm = attention.query_norm.exists();
  if (KeysInWindow(shape.window_size.value_or("")) != attention.window)
    shape.window_size = absl::StrCat(attention.window - 1, ",0");

  shape.swiglu = mlp.activation == MlpActivation::kSwiGlu;
  shape.disable_bias_linear = !attention.residual.out.has_bias && !mlp.residual.out.has_bias;
  shape.add_qkv_bias = attention.residual.in.has_bias;
  shape.normalization = norm.kind == NormKind::kLayerNorm ? "layernorm" : "rmsnorm";
  shape.norm_epsilon = norm.epsilon;

  if (attention.rope) {
    TakeRope(model, attention, shape);
  } else {
    shape.position_embedding_type = "learned_absolute";
    shape.max_position_embeddings = model.max_positions;
  }
  // Published models pad their vocabulary in many ways, so only more tokens than rows are a difference.
  shape.vocab_size = std::min(shape.vocab_size.value_or(0), model.vocabulary);
  shape.padded_vocab_size = model.vocabulary;
  shape.untie_embeddings_and_output_weights = !model.tied_embeddings;
  return shape;
}

}  // namespace eagerpipe
