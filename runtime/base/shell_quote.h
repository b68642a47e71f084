#pragma once

#include <string>

namespace eagerpipe {

// `word` as one argument, for a shell or a flag file.
std::string ShellQuoted(const std::string& word);

}  // namespace eagerpipe
