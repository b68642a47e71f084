#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "launch/flags/settings.h"

// Megatron-LM's flags that set nothing here: each either has no effect or is refused.
namespace eagerpipe {

// The words after each such flag, by its name.
using ForeignFlags = std::map<std::string, std::string>;

bool IsForeignFlag(const std::string& name);

// Refuses one that would change the result.
absl::Status CheckHasNoEffect(const std::string& name, const std::string& value, const Settings& settings);

}  // namespace eagerpipe
