#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace eagerpipe {

// Reads a line of a flag file as a shell would: quotes, backslashes, comments, ~, $NAME and ${NAME}. Unlike
// wordexp(3), it leaves globs to --data-path, keeps a variable's value one word, and takes ~ after "--flag=".
absl::StatusOr<std::vector<std::string>> SplitWords(absl::string_view line);

// `path` with a home folder in place of a leading ~ or ~USER.
std::string WithHome(const std::string& path);

}  // namespace eagerpipe
