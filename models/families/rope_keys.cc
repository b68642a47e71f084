#include "models/families/rope_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/families/decoder.h"

namespace eagerpipe {
namespace {

constexpr const char* kOriginalKey = "original_max_position_embeddings";

const char* TypeKeyOf(const nlohmann::json& rope) {
  return rope.contains("rope_type") ? "rope_type" : "type";
}

// Works a scaling's keys into frequencies. The formulas are transformers'.
class RopeScaler {
 public:
  RopeScaler(ConfigKeys keys, int width, int max_positions)
      : keys_(keys),
        width_(width),
        max_positions_(max_positions),
        rope_{.theta = keys.Positive("rope_theta")} {}

  RopeSpec Scale(const char* type_key) && {
    rope_.scaling = keys_.Typed<std::string>(type_key, "default");
    if (rope_.scaling == "default") {
      rope_.frequencies = Frequencies([](int, double plain) { return plain; });
    } else if (rope_.scaling == "linear") {
      const double factor = keys_.Positive("factor");
      rope_.frequencies = Frequencies([&](int, double plain) { return plain / factor; });
    } else if (rope_.scaling == "llama3") {
      ScaleByWavelength();
    } else if (rope_.scaling == "yarn") {
      ScaleAsYarn();
    } else if (rope_.scaling == "longrope") {
      ScaleByLists();
    } else {
      keys_.Refuse(type_key,
                   R"(the RoPE types supported are "default", "linear", "llama3", "yarn" and "longrope")");
    }
    return std::move(rope_);
  }

 private:
  std::vector<float> Frequencies(const std::function<double(int pair, double plain)>& scaled) const {
    std::vector<float> frequencies(width_ / 2);
    for (int pair = 0; pair < width_ / 2; ++pair)
      frequencies[pair] = static_cast<float>(scaled(pair, std::pow(rope_.theta, -2.0 * pair / width_)));
    return frequencies;
  }

  double OriginalPositions() { return keys_.Positive(kOriginalKey, max_positions_); }

  // Pairs that turn often within the original length stay, slow ones are divided, and those between blend.
  void ScaleByWavelength() {
    const double factor = keys_.Positive("factor"), low = keys_.Positive("low_freq_factor"),
                 high = keys_.Positive("high_freq_factor"), original = OriginalPositions();
    if (high <= low) keys_.Refuse("high_freq_factor", "it must be above low_freq_factor");
    rope_.frequencies = Frequencies([&](int, double plain) {
      const double turns = original * plain / (2 * std::numbers::pi);
      return std::lerp(plain / factor, plain, std::clamp((turns - low) / (high - low), 0.0, 1.0));
    });
  }

  // The same idea, with a ramp that is linear in the pair's number.
  void ScaleAsYarn() {
    const double original = OriginalPositions(), factor = keys_.Positive("factor", max_positions_ / original);
    if (rope_.theta <= 1) keys_.Refuse("rope_theta", "YaRN needs it to be above 1");
    const auto pair_that_turns = [&](const char* key, double otherwise) {
      const double turns = keys_.Number(key, 0) == 0 ? otherwise : keys_.Positive(key);
      return width_ * std::log(original / (turns * 2 * std::numbers::pi)) / (2 * std::log(rope_.theta));
    };
    double low = pair_that_turns("beta_fast", 32), high = pair_that_turns("beta_slow", 1);
    if (keys_.Typed("truncate", true)) std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
    low = std::max(low, 0.0);
    high = std::min(high, width_ - 1.0);
    if (low == high) high += 0.001;
    rope_.frequencies = Frequencies([&](int pair, double plain) {
      return std::lerp(plain, plain / factor, std::clamp((pair - low) / (high - low), 0.0, 1.0));
    });
    const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
    const double above = keys_.Number("mscale", 0), below = keys_.Number("mscale_all_dim", 0);
    SetAmplitude(above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
  }

  // A divisor for each pair, from one list up to the original length and from another past it.
  void ScaleByLists() {
    const auto divided_by = [&](const char* key) {
      const nlohmann::json list = keys_.Value(key);
      const bool fits = list.is_array() && std::ssize(list) == width_ / 2 &&
                        std::all_of(list.begin(), list.end(),
                                    [](const nlohmann::json& item) { return item.is_number() && item > 0; });
      if (!fits)
        keys_.Fail(Invalid("%s must list %d positive numbers, one for each rotated pair", key, width_ / 2));
      return Frequencies(
          [&](int pair, double plain) { return fits ? plain / list[pair].get<double>() : plain; });
    };
    rope_.frequencies = divided_by("short_factor");
    rope_.long_frequencies = divided_by("long_factor");
    rope_.longest_short = keys_.Size(kOriginalKey, kMaxPositions, max_positions_);
    const double original = rope_.longest_short, factor = keys_.Positive("factor", max_positions_ / original);
    SetAmplitude(factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original)));
  }

  void SetAmplitude(double otherwise) {
    rope_.amplitude = static_cast<float>(keys_.Positive("attention_factor", otherwise));
    if (!std::isfinite(rope_.amplitude)) keys_.Refuse("attention_factor", "it must come to a finite number");
  }

  ConfigKeys keys_;
  int width_, max_positions_;
  RopeSpec rope_;
};

bool IsByLayerType(const nlohmann::json& rope) {
  return rope.contains("full_attention") || rope.contains("sliding_attention");
}

}  // namespace

nlohmann::json GatherRopeKeys(ConfigKeys& keys) {
  nlohmann::json rope = keys.Typed("rope_scaling", nlohmann::json::object());
  if (rope.empty()) rope = keys.Typed("rope_parameters", nlohmann::json::object());
  if (IsByLayerType(rope)) keys.Refuse("rope_parameters", "this model_type has one RoPE for all layers");
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (keys.Has(key) && rope[key].is_null()) rope[key] = keys.Value(key);
  }
  if (keys.Has(kOriginalKey)) rope[kOriginalKey] = keys.Value(kOriginalKey);
  return rope;
}

RopeSpec RopeOfKeys(ConfigKeys& keys, const nlohmann::json& rope, int head_dim, bool may_be_partial) {
  ConfigKeys inside = keys.Inside(rope);
  if (!may_be_partial) inside.Require("partial_rotary_factor", 1);
  const double share = inside.Positive("partial_rotary_factor", 1);
  const auto width = static_cast<int>(head_dim * std::min(share, 1.0));
  if (share != 1 && (share > 1 || width == 0 || width % 2 != 0))
    inside.Refuse("partial_rotary_factor",
                  absl::StrCat("it must give an even part of a head's ", head_dim, " values"));
  if (width % 2 != 0) keys.Fail(Invalid("head_dim is %d; RoPE needs an even size", head_dim));
  return RopeScaler(inside, width, keys.Size("max_position_embeddings", kMaxPositions))
      .Scale(TypeKeyOf(rope));
}

RopeByLayerType ReadRopeByLayerType(ConfigKeys& keys, int head_dim, double default_sliding_theta) {
  keys.Require("partial_rotary_factor", 1);
  const nlohmann::json both = keys.Typed("rope_parameters", nlohmann::json::object());
  if (!both.empty() && !IsByLayerType(both))
    keys.Refuse("rope_parameters",
                "this model_type needs it by layer type: full_attention and sliding_attention");
  const auto read = [&](const char* type, const nlohmann::json& scaling, double theta) {
    nlohmann::json rope = keys.Inside(both).Typed(type, nlohmann::json{{"rope_type", "default"}});
    rope.update(scaling);
    rope.erase("truncate");  // transformers does not look for it here
    if (rope["rope_theta"].is_null()) rope["rope_theta"] = theta;
    return RopeOfKeys(keys, rope, head_dim);
  };
  return {read("sliding_attention", nlohmann::json::object(), default_sliding_theta),
          read("full_attention", keys.Typed("rope_scaling", nlohmann::json::object()),
               keys.Positive("rope_theta"))};
}

void UseOlderRopeKeys(nlohmann::json& config, const char* local_theta_key) {
  const auto object_at = [](const nlohmann::json& parent, const char* key) {
    return parent.contains(key) && parent[key].is_object() ? parent[key] : nlohmann::json::object();
  };
  const nlohmann::json parameters = object_at(config, "rope_parameters"),
                       older = object_at(config, "rope_scaling");
  nlohmann::json rope = older.empty() ? parameters : older;
  if (IsByLayerType(parameters)) {  // it stays, since the older keys cannot say all that it can
    rope = object_at(parameters, "full_attention");
    rope.update(older);
    const nlohmann::json sliding = object_at(parameters, "sliding_attention");
    if (local_theta_key != nullptr && sliding.contains("rope_theta"))
      config[local_theta_key] = sliding["rope_theta"];
  } else {
    config.erase("rope_parameters");
  }
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(key) && !rope[key].is_null()) config[key] = rope[key];
    rope.erase(key);
  }
  if (rope.value(TypeKeyOf(rope), nlohmann::json("default")) != "default") {
    config["rope_scaling"] = rope;
  } else if (!older.empty()) {
    config["rope_scaling"] = nullptr;
  }
}

}  // namespace eagerpipe
