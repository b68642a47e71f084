#include "models/families/hf_config.h"

#include "absl/strings/str_join.h"
#include "models/families/decoder.h"
#include "models/families/family.h"
#include "models/families/hub_cache.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"
#include "models/layers/rope.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// The object that describes the model that trains, in a config that parses.
nlohmann::json& TextPartOf(nlohmann::json& config) {
  if (FindFamily(config["model_type"])->text_model_type.empty()) return config;
  nlohmann::json& text = config["text_config"];
  if (text.is_null()) text = nlohmann::json::object();
  return text;
}

// A multimodal model ties its head as the outer config says, and by default as its family does.
nlohmann::json TextKeysOf(ConfigKeys& outer, const Family& family) {
  nlohmann::json text = outer.Typed("text_config", nlohmann::json::object());
  outer.Inside(text).Require("model_type", family.text_model_type);
  text.erase("tie_word_embeddings");
  if (outer.Has("tie_word_embeddings")) text["tie_word_embeddings"] = outer.Value("tie_word_embeddings");
  text["model_type"] = family.text_model_type;
  return text;
}

absl::StatusOr<ModelConfig> WithoutOtherModalities(const ModelConfig& config) {
  const Family& family = *FindFamily(config.family);
  if (family.text_model_type.empty()) return config;
  absl::Status checked_before;
  const auto json = nlohmann::json::parse(config.source);
  ConfigKeys outer(json, checked_before);
  return ParseHfConfig(TextKeysOf(outer, family));
}

// Of the first layer whose RoPE is scaled, or else "default"; empty without RoPE.
std::string ScalingOf(const ModelConfig& model) {
  std::string scaling;
  for (const LayerSpec& layer : model.specs) {
    const RopeSpec* rope = RopeOf(layer);
    if (rope != nullptr && (scaling.empty() || scaling == "default")) scaling = rope->scaling;
  }
  return scaling;
}

absl::StatusOr<ModelSource> ReadModelAt(const std::filesystem::path& path) {
  ModelSource source;
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) source.folder = path;
  const std::filesystem::path file = source.folder ? path / "config.json" : path;
  EP_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(file));
  absl::StatusOr<ModelConfig> config = ParseHfConfig(json);
  if (config.ok() && !source.folder) config = WithoutOtherModalities(*config);
  if (!config.ok()) return WithContext(file.string(), config.status());
  source.config = *std::move(config);
  return source;
}

absl::StatusOr<ModelSource> ReadCachedModel(const std::string& hub_name) {
  const std::optional<std::filesystem::path> snapshot = FindSnapshot(hub_name);
  if (!snapshot || !PathExists(*snapshot / "config.json")) {
    return Invalid(
        "--model '%s' is not a file or a folder, and is not in the Hugging Face cache at %s. %s\n"
        "For plan, the config is enough:\n  hf download %s config.json",
        hub_name, HubCacheFolder().string(), HowToDownload(hub_name), hub_name);
  }
  EP_ASSIGN_OR_RETURN(ModelSource source, ReadModelAt(*snapshot));
  source.hub_name = hub_name;
  return source;
}

}  // namespace

absl::StatusOr<ModelConfig> ParseHfConfig(const nlohmann::json& json) {
  absl::Status status;
  ConfigKeys outer(json, status);
  const Family* family = FindFamily(outer.Typed<std::string>("model_type", ""));
  if (family == nullptr) {
    outer.Refuse("model_type", "those supported are " + absl::StrJoin(ModelTypes(), ", "));
    return status;
  }
  outer.Require("quantization_config", nullptr);
  if (!family->has_retired_remote_code) outer.Require("auto_map", nullptr);

  const nlohmann::json filled =
      With(family->defaults, family->text_model_type.empty() ? json : TextKeysOf(outer, *family));
  ConfigKeys keys(filled, status);
  keys.Require("is_causal", true);
  keys.Require("per_layer_config", nullptr);
  ModelConfig config{.family = family->model_type,
                     .vocabulary = keys.Integer("vocab_size", 0),
                     .tied_embeddings = keys.Switch("tie_word_embeddings"),
                     .init_stddev = keys.Number("initializer_range", 0.02),
                     .source = json.dump()};
  if (config.init_stddev < 0) keys.Refuse("initializer_range", "it cannot be negative");
  family->describe(keys, config);
  EP_RETURN_IF_ERROR(status);
  EP_RETURN_IF_ERROR(CheckConfig(config));
  return config;
}

nlohmann::json HfConfigOf(const ModelConfig& config) {
  const Family& family = *FindFamily(config.family);
  auto json = nlohmann::json::parse(config.source);
  json["architectures"] = nlohmann::json::array({family.architecture});
  json.erase("auto_map");  // the code that it names is not exported
  SetVocabulary(json, config.vocabulary);
  UseOlderRopeKeys(TextPartOf(json), family.local_theta_key);
  return json;
}

absl::StatusOr<ModelConfig> WithKeys(const ModelConfig& config, const nlohmann::json& keys) {
  nlohmann::json json = HfConfigOf(config);
  TextPartOf(json).update(keys);
  return ParseHfConfig(json);
}

absl::StatusOr<ModelConfig> WithYarn(const ModelConfig& config, double factor, std::optional<int> original) {
  constexpr const char* kOriginalKey = "original_max_position_embeddings";
  const std::string before = ScalingOf(config);
  if (before.empty()) return Invalid("this model has no RoPE");
  if (before != "default" && before != "yarn")
    return Invalid("this model's RoPE is already scaled, by %s, and YaRN would undo that", before);
  nlohmann::json json = HfConfigOf(config);
  nlohmann::json rope =
      before == "yarn" ? TextPartOf(json)["rope_scaling"] : nlohmann::json{{"rope_type", "yarn"}};
  const double from = original                         ? *original
                      : rope[kOriginalKey].is_number() ? rope[kOriginalKey].get<double>()
                                                       : config.max_positions;
  rope.update({{"factor", factor}, {kOriginalKey, std::llround(from)}});
  if (from * factor > kMaxPositions)
    return Invalid("%g x %g positions pass the limit of %d", factor, from, kMaxPositions);
  absl::StatusOr<ModelConfig> scaled =
      WithKeys(config, {{"rope_scaling", rope}, {"max_position_embeddings", std::llround(from * factor)}});
  if (scaled.ok() && ScalingOf(*scaled) == "yarn") return scaled;
  return Invalid("transformers has no YaRN for a model of type %s", config.family);
}

void SetVocabulary(nlohmann::json& config, int vocabulary) {
  const absl::StatusOr<ModelConfig> before = ParseHfConfig(config);
  if (!before.ok() || before->vocabulary == vocabulary) return;
  nlohmann::json& text = TextPartOf(config);
  text["vocab_size"] = vocabulary;
  if (before->padding_token) text["pad_token_id"] = *before->padding_token;  // it may count from the end
}

void RaiseMaxPositions(nlohmann::json& config, int positions) {
  const absl::StatusOr<ModelConfig> before = ParseHfConfig(config);
  if (!before.ok() || positions <= before->max_positions) return;
  nlohmann::json raised = config;
  TextPartOf(raised)["max_position_embeddings"] = positions;
  const absl::StatusOr<ModelConfig> after = ParseHfConfig(raised);
  if (after.ok() && Serialize(*after) == Serialize(*before)) config = std::move(raised);
}

void TakeYarnOf(nlohmann::json& config, const ModelConfig& model) {
  if (ScalingOf(model) != "yarn") return;
  nlohmann::json scaled = HfConfigOf(model);
  const nlohmann::json& theirs = TextPartOf(scaled);
  nlohmann::json& text = TextPartOf(config);
  if (text.value("rope_scaling", nlohmann::json()) == theirs["rope_scaling"]) return;
  text.update({{"rope_scaling", theirs["rope_scaling"]}, {"max_position_embeddings", model.max_positions}});
}

absl::StatusOr<ModelSource> FindModel(const std::string& model) {
  if (std::error_code ignored; std::filesystem::exists(model, ignored)) return ReadModelAt(model);
  if (const std::optional<ModelConfig> preset = FindPreset(model))
    return ModelSource{.config = *preset, .is_preset = true};
  if (IsHubName(model)) return ReadCachedModel(model);
  return Invalid("--model '%s' is not a file, a folder, a hub name (org/name) or a preset (%s)", model,
                 absl::StrJoin(PresetNames(), ", "));
}

}  // namespace eagerpipe
