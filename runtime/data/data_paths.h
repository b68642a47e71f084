#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace eagerpipe {

// Files that are shuffled together: all of a plain list, or one entry of a blend.
struct DataSource {
  std::string name;                // as typed
  std::vector<std::string> paths;  // of the files that hold the tokens
  double weight = 1;
};

// `items` are paths, or weights and paths in turn. A path is a file, a Megatron prefix or a glob of either.
absl::StatusOr<std::vector<DataSource>> FindSources(const std::vector<std::string>& items);

}  // namespace eagerpipe
