#pragma once

#include <string>
#include <vector>

#include "models/layers/config.h"

namespace eagerpipe {

// What a folder's tensors are to a model, by their names.

// `name` itself, then as each of `other_prefixes` would have it. One that does not apply repeats `name`.
std::vector<std::string> SpellingsOf(const HfNaming& naming, const std::string& name);

// `tensors` is a map by name.
template <typename ByName>
auto FindHfTensor(const HfNaming& naming, const ByName& tensors, const std::string& name) {
  for (const std::string& spelling : SpellingsOf(naming, name)) {
    if (const auto found = tensors.find(spelling); found != tensors.end()) return found;
  }
  return tensors.end();
}

bool IsDerivedBuffer(const HfNaming& naming, const std::string& name);
bool IsPassedThrough(const HfNaming& naming, const std::string& name);

}  // namespace eagerpipe
