#pragma once

#include <string>

namespace eagerpipe {

// What --version prints.
std::string VersionText();

}  // namespace eagerpipe
