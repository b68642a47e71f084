#include "models/families/registry.h"

#include "absl/strings/match.h"
#include "models/families/family.h"
#include "models/families/hf_config.h"

namespace eagerpipe {
namespace {

const std::vector<Family>& Families() {
#define EP_CALL_FAMILY(Function) Function(),
  static const std::vector<Family> families = {EP_FOR_EACH_FAMILY(EP_CALL_FAMILY)};
#undef EP_CALL_FAMILY
  return families;
}

}  // namespace

const Family* FindFamily(const std::string& model_type) {
  const auto found = std::ranges::find(Families(), model_type, &Family::model_type);
  return found != Families().end() ? &*found : nullptr;
}

std::vector<std::string> ModelTypes() {
  std::vector<std::string> types;
  for (const Family& family : Families()) types.push_back(family.model_type);
  return types;
}

// The defaults are spelt out, since not every reader of an export knows transformers' own.
std::optional<ModelConfig> FindPreset(const std::string& name) {
  for (const Family& family : Families()) {
    for (const auto& [preset, keys] : family.presets) {
      if (absl::EqualsIgnoreCase(preset, name))
        return ParseHfConfig(With(With(family.defaults, keys), {{"model_type", family.model_type}})).value();
    }
  }
  return std::nullopt;
}

std::vector<std::string> PresetNames() {
  std::vector<std::string> names;
  for (const Family& family : Families()) {
    for (const auto& [name, keys] : family.presets) names.push_back(name);
  }
  return names;
}

}  // namespace eagerpipe
