#include "models/hf_config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "models/json_file.h"

namespace eagerpipe {
namespace {

using Json = nlohmann::json;

// Reads typed keys of one object, keeping the first error. A key that is null counts as absent.
class KeyReader {
 public:
  KeyReader(const Json& object, absl::Status& status) : object_(object), status_(status) {}

  bool Has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }

  double Number(const char* key, std::optional<double> otherwise) {
    if (Has(key) && object_[key].is_number()) return object_[key].get<double>();
    if (Has(key) || !otherwise) Refuse(key, "it must be a number");
    return otherwise.value_or(0);
  }

  int Integer(const char* key, int otherwise) {
    const double value = Number(key, otherwise);
    if (value == std::trunc(value) && std::abs(value) <= std::numeric_limits<int>::max()) {
      return static_cast<int>(value);
    }
    Refuse(key, "it must be a whole number below 2^31");
    return otherwise;
  }

  template <typename Value>
  Value Typed(const char* key, const Value& otherwise) {
    const Json example = otherwise;
    if (Has(key) && object_[key].type() == example.type()) return object_[key].get<Value>();
    if (Has(key)) Refuse(key, absl::StrCat("it must be of type ", example.type_name()));
    return otherwise;
  }

  // For a key with one supported value; null stands for "absent".
  void Require(const char* key, const Json& supported) {
    if (!Has(key) || object_[key] == supported) return;
    Refuse(key, supported.is_null() ? "that is not supported" : "only " + supported.dump() + " is supported");
  }

  void Refuse(const char* key, const std::string& why) {
    status_.Update(Invalid("%s is %s; %s", key, Has(key) ? object_[key].dump() : "missing", why));
  }

 private:
  const Json& object_;
  absl::Status& status_;
};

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

}  // namespace

absl::StatusOr<ModelConfig> ParseHfConfig(const Json& json) {
  absl::Status status;
  KeyReader keys(json, status);
  if (!keys.Has("model_type")) keys.Refuse("model_type", R"(a Llama config has "model_type": "llama")");
  keys.Require("model_type", "llama");
  keys.Require("hidden_act", "silu");
  keys.Require("is_causal", true);
  for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved"}) keys.Require(key, false);
  for (const char* key : {"quantization_config", "auto_map", "sliding_window"}) keys.Require(key, nullptr);

  ModelConfig config;
  config.vocabulary = keys.Integer("vocab_size", 32000);
  config.hidden = keys.Integer("hidden_size", 4096);
  config.blocks = keys.Integer("num_hidden_layers", 32);
  config.heads = keys.Integer("num_attention_heads", 32);
  config.kv_heads = keys.Integer("num_key_value_heads", config.heads);
  config.head_dim = keys.Integer("head_dim", config.heads > 0 ? config.hidden / config.heads : 0);
  config.ffn = keys.Integer("intermediate_size", 11008);
  config.max_positions = keys.Integer("max_position_embeddings", 2048);
  config.tied_embeddings = keys.Typed("tie_word_embeddings", false);
  config.norm_epsilon = keys.Number("rms_norm_eps", 1e-6);
  config.init_stddev = keys.Number("initializer_range", 0.02);
  config.has_dropout = keys.Number("attention_dropout", 0) != 0;
  if (keys.Has("pad_token_id")) {  // PyTorch counts a negative index from the end
    const int token = keys.Integer("pad_token_id", 0);
    config.padding_token = token < 0 && config.vocabulary > 0 ? token + config.vocabulary : token;
  }
  ReadRope(keys, config, status);
  EP_RETURN_IF_ERROR(status);
  EP_RETURN_IF_ERROR(CheckConfig(config));
  return config;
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
