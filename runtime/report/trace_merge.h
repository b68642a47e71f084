#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"

namespace eagerpipe {

// Writes the traces of several runs as one, on the wall clock of their first ranks. Each process is named
// after its run's folder. It needs no other rank.
absl::Status MergeTraces(const std::vector<std::filesystem::path>& run_folders,
                         const std::filesystem::path& out_file);

}  // namespace eagerpipe
