#include "models/hf_config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "models/json_file.h"
#include "models/key_reader.h"

namespace eagerpipe {
namespace {

using Json = nlohmann::json;

// transformers 4 writes rope_theta and rope_scaling; transformers 5 writes both inside rope_parameters.
void ReadRope(KeyReader& top, ModelConfig& config, absl::Status& status) {
  Json rope = top.Typed("rope_scaling", Json::object());
  if (rope.empty()) rope = top.Typed("rope_parameters", Json::object());
  KeyReader keys(rope, status);
  config.rope_theta = keys.Number("rope_theta", top.Number("rope_theta", 10000));
  for (KeyReader* level : {&top, &keys}) level->Require("partial_rotary_factor", 1);
  const char* type_key = keys.Has("rope_type") ? "rope_type" : "type";
  const auto type = keys.Typed<std::string>(type_key, "default");
  if (type == "llama3") {
    config.rope_scaling = {keys.Number("factor", {}), keys.Number("low_freq_factor", {}),
                           keys.Number("high_freq_factor", {}),
                           keys.Number("original_max_position_embeddings", {})};
  } else if (type != "default") {
    keys.Refuse(type_key, R"(only the RoPE types "default" and "llama3" are supported)");
  }
}

// A family's names, and what transformers takes for keys that are absent. 0 key and value heads: as many as
// queries.
struct FamilyFacts {
  Family family;
  const char *model_type, *architecture;
  int vocabulary, ffn, kv_heads, max_positions;
};

constexpr std::array kFamilies = {
    FamilyFacts{Family::kLlama, "llama", "LlamaForCausalLM", 32000, 11008, 0, 2048},
    FamilyFacts{Family::kMistral, "mistral", "MistralForCausalLM", 32000, 14336, 8, 131072},
    FamilyFacts{Family::kQwen2, "qwen2", "Qwen2ForCausalLM", 151936, 22016, 32, 32768},
    FamilyFacts{Family::kQwen3, "qwen3", "Qwen3ForCausalLM", 151936, 22016, 32, 32768},
    FamilyFacts{Family::kGpt2, "gpt2", "GPT2LMHeadModel", 50257, 0, 0, 1024},
};

std::optional<int> ReadSlidingWindow(const Json& json, KeyReader& keys, const ModelConfig& config) {
  if (config.family == Family::kLlama) keys.Require("sliding_window", nullptr);
  if (config.family == Family::kLlama || (json.contains("sliding_window") && !keys.Has("sliding_window")))
    return std::nullopt;
  if (config.family != Family::kMistral) {
    const Json types = keys.Typed("layer_types", Json::array());
    const bool some_layer_slides =
        types.empty() ? keys.Integer("max_window_layers", 28) < config.blocks
                      : std::count(types.begin(), types.end(), "full_attention") != std::ssize(types);
    if (!keys.Typed("use_sliding_window", false) || !some_layer_slides) return std::nullopt;
  }
  return keys.Integer("sliding_window", 4096);
}

void ReadLlamaLike(const Json& json, KeyReader& keys, const FamilyFacts& facts, ModelConfig& config) {
  keys.Require("hidden_act", "silu");
  for (const char* key : {"mlp_bias", "rope_interleaved"}) keys.Require(key, false);
  config.hidden = keys.Integer("hidden_size", 4096);
  config.blocks = keys.Integer("num_hidden_layers", 32);
  config.heads = keys.Integer("num_attention_heads", 32);
  config.kv_heads = keys.Integer(
      "num_key_value_heads",
      json.contains("num_key_value_heads") || facts.kv_heads == 0 ? config.heads : facts.kv_heads);
  config.head_dim = keys.Integer(
      "head_dim", facts.family == Family::kQwen3 ? 128 : config.hidden / std::max(config.heads, 1));
  config.ffn = keys.Integer("intermediate_size", facts.ffn);
  config.max_positions = keys.Integer("max_position_embeddings", facts.max_positions);
  config.norm_epsilon = keys.Number("rms_norm_eps", 1e-6);
  config.has_dropout = keys.Number("attention_dropout", 0) != 0;
  if (facts.family == Family::kLlama || facts.family == Family::kQwen3)
    config.attention_bias = keys.Typed("attention_bias", false);
  config.sliding_window = ReadSlidingWindow(json, keys, config);
  if (keys.Has("pad_token_id")) {  // PyTorch counts a negative index from the end
    const int token = keys.Integer("pad_token_id", 0);
    config.padding_token = token < 0 && config.vocabulary > 0 ? token + config.vocabulary : token;
  }
}

constexpr std::array kGpt2Dropouts = {"resid_pdrop", "embd_pdrop", "attn_pdrop"};

void ReadGpt2(KeyReader& keys, const FamilyFacts& facts, ModelConfig& config) {
  if (keys.Typed<std::string>("activation_function", "") != "gelu_pytorch_tanh")
    keys.Require("activation_function", "gelu_new");
  keys.Require("scale_attn_weights", true);
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) keys.Require(key, false);
  config.hidden = keys.Integer("hidden_size", keys.Integer("n_embd", 768));
  config.blocks = keys.Integer("num_hidden_layers", keys.Integer("n_layer", 12));
  config.heads = config.kv_heads = keys.Integer("num_attention_heads", keys.Integer("n_head", 12));
  config.head_dim = config.hidden / std::max(config.heads, 1);
  if (config.head_dim * config.heads != config.hidden) keys.Refuse("n_head", "it must divide n_embd");
  config.ffn = keys.Integer("n_inner", 4 * std::clamp(config.hidden, 0, 1 << 20));
  config.max_positions =
      keys.Integer("max_position_embeddings", keys.Integer("n_positions", facts.max_positions));
  config.norm_epsilon = keys.Number("layer_norm_epsilon", 1e-5);
  for (const char* key : kGpt2Dropouts) config.has_dropout |= keys.Number(key, 0.1) != 0;
}

Json LlamaLikeKeys(const ModelConfig& config) {
  Json json = {{"hidden_size", config.hidden},
               {"num_hidden_layers", config.blocks},
               {"num_attention_heads", config.heads},
               {"num_key_value_heads", config.kv_heads},
               {"head_dim", config.head_dim},
               {"intermediate_size", config.ffn},
               {"max_position_embeddings", config.max_positions},
               {"rms_norm_eps", config.norm_epsilon},
               {"rope_theta", config.rope_theta},
               {"attention_bias", config.attention_bias},
               {"attention_dropout", config.has_dropout ? 0.1 : 0},
               {"sliding_window", nullptr}};
  if (config.padding_token) json["pad_token_id"] = *config.padding_token;
  if (config.sliding_window)
    json.update(
        {{"sliding_window", *config.sliding_window}, {"use_sliding_window", true}, {"max_window_layers", 0}});
  if (const std::optional<RopeScaling>& scaling = config.rope_scaling) {
    json["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", scaling->factor},
                            {"low_freq_factor", scaling->low_freq_factor},
                            {"high_freq_factor", scaling->high_freq_factor},
                            {"original_max_position_embeddings", std::llround(scaling->original_positions)}};
  }
  return json;
}

Json Gpt2Keys(const ModelConfig& config) {
  Json json = {{"n_embd", config.hidden},
               {"n_layer", config.blocks},
               {"n_head", config.heads},
               {"n_inner", config.ffn},
               {"n_positions", config.max_positions},
               {"n_ctx", config.max_positions},  // GGUF converters read this one
               {"layer_norm_epsilon", config.norm_epsilon}};
  for (const char* key : kGpt2Dropouts) json[key] = config.has_dropout ? 0.1 : 0;
  return json;
}

}  // namespace

absl::StatusOr<ModelConfig> ParseHfConfig(const Json& json) {
  absl::Status status;
  KeyReader keys(json, status);
  const auto* facts =
      std::ranges::find(kFamilies, keys.Typed<std::string>("model_type", ""), &FamilyFacts::model_type);
  if (facts == kFamilies.end())
    keys.Refuse("model_type", "llama, mistral, qwen2, qwen3 and gpt2 are supported");
  EP_RETURN_IF_ERROR(status);
  keys.Require("is_causal", true);
  for (const char* key : {"quantization_config", "auto_map"}) keys.Require(key, nullptr);

  ModelConfig config{.vocabulary = keys.Integer("vocab_size", facts->vocabulary),
                     .tied_embeddings = keys.Typed("tie_word_embeddings", facts->family == Family::kGpt2),
                     .init_stddev = keys.Number("initializer_range", 0.02),
                     .family = facts->family};
  if (config.is_gpt2()) {
    ReadGpt2(keys, *facts, config);
  } else {
    ReadLlamaLike(json, keys, *facts, config);
    ReadRope(keys, config, status);
  }
  EP_RETURN_IF_ERROR(status);
  EP_RETURN_IF_ERROR(CheckConfig(config));
  return config;
}

Json HfConfigOf(const ModelConfig& config) {
  const FamilyFacts& facts = *std::ranges::find(kFamilies, config.family, &FamilyFacts::family);
  Json json = config.is_gpt2() ? Gpt2Keys(config) : LlamaLikeKeys(config);
  json.update({{"model_type", facts.model_type},
               {"architectures", Json::array({facts.architecture})},
               {"vocab_size", config.vocabulary},
               {"tie_word_embeddings", config.tied_embeddings},
               {"initializer_range", config.init_stddev}});
  return json;
}

absl::StatusOr<ModelSource> FindModel(const std::string& model) {
  std::error_code ignored;
  if (!std::filesystem::exists(model, ignored)) {
    if (const std::optional<ModelConfig> preset = FindPreset(model)) return ModelSource{.config = *preset};
    return Invalid("--model '%s' is not a file, a folder or a preset (%s)", model,
                   absl::StrJoin(PresetNames(), ", "));
  }
  ModelSource source;
  if (std::filesystem::is_directory(model, ignored)) source.folder = model;
  const std::filesystem::path file =
      source.folder ? *source.folder / "config.json" : std::filesystem::path(model);
  EP_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(file));
  const absl::StatusOr<ModelConfig> config = ParseHfConfig(json);
  if (!config.ok()) return WithContext(file.string(), config.status());
  source.config = *config;
  return source;
}

}  // namespace eagerpipe
