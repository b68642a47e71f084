#pragma once

#include <string>

#include "launch/flags/settings.h"

namespace eagerpipe {

// The command's flags by topic, with their defaults.
std::string FlagHelp(Command command);

}  // namespace eagerpipe
