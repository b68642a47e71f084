#include "runtime/checkpoint/hf_names.h"

#include <algorithm>

namespace eagerpipe {

std::vector<std::string> SpellingsOf(const HfNaming& naming, const std::string& name) {
  std::vector<std::string> spellings = {name};
  for (const auto& [ours, other] : naming.other_prefixes)
    spellings.push_back(name.starts_with(ours) ? other + name.substr(ours.size()) : name);
  return spellings;
}

bool IsDerivedBuffer(const HfNaming& naming, const std::string& name) {
  return std::ranges::any_of(naming.derived_suffixes,
                             [&](const std::string& suffix) { return name.ends_with(suffix); });
}

bool IsPassedThrough(const HfNaming& naming, const std::string& name) {
  return std::ranges::any_of(naming.passed_prefixes,
                             [&](const std::string& prefix) { return name.starts_with(prefix); });
}

}  // namespace eagerpipe
