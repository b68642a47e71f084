#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "models/layers/config.h"
#include "runtime/base/key_reader.h"

namespace eagerpipe {

// The keys of a config.json. It keeps the first error, and then gives values that are safe to go on with.
class ConfigKeys : public KeyReader {
 public:
  // The references outlive this.
  ConfigKeys(const Json& json, absl::Status& status)
      : KeyReader(json, status), json_(json), status_(status) {}

  // From 1 to `limit`.
  int Size(const char* key, int limit, std::optional<int> otherwise = std::nullopt);
  double Positive(const char* key, std::optional<double> otherwise = std::nullopt);
  bool Switch(const char* key) { return Typed(key, false); }

  // Null if it is absent.
  Json Value(const char* key) const { return json_.value(key, Json()); }

  // For an object inside this one, which outlives the result.
  ConfigKeys Inside(const Json& object) { return {object, status_}; }
  void Fail(const absl::Status& error) { status_.Update(error); }

 private:
  const Json& json_;
  absl::Status& status_;
};

// A model by name, as the keys of its config.json.
using Preset = std::pair<std::string, nlohmann::json>;

// A kind of model, as transformers defines it. Each has a file in this folder, and a line in registry.h.
struct Family {
  std::string model_type, architecture;
  nlohmann::json defaults;  // what transformers takes for the keys that are absent
  // Adds the layers to a model whose vocabulary, tying and initial range have been read.
  void (*describe)(ConfigKeys& keys, ModelConfig& model);
  std::vector<Preset> presets;
  bool has_retired_remote_code = false;   // its configs name an auto_map, though transformers has the model
  const char* local_theta_key = nullptr;  // transformers 4's key for the RoPE base of windowed layers
  // Of a multimodal family, whose text_config holds the model that trains.
  std::string text_model_type;
};

// The keys that give a preset its sizes.
nlohmann::json Sizes(int vocabulary, int hidden, int blocks, int heads, int kv_heads, int ffn, int positions);

// `keys` with `more` added, or in place of their own.
nlohmann::json With(nlohmann::json keys, const nlohmann::json::object_t& more);

}  // namespace eagerpipe
