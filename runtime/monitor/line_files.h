#pragma once

#include <filesystem>
#include <functional>
#include <ios>
#include <string>

#include "absl/status/status.h"

// Text files that grow by a few lines at each step.
namespace eagerpipe::monitor {

// Makes the file and its folder if they are missing. `mode` is `app` or `trunc`.
absl::Status WriteText(const std::filesystem::path& path, const std::string& text,
                       std::ios::openmode mode = std::ios::app);

// Empty if there is no such file.
std::string FirstLineOf(const std::filesystem::path& path);

// Keeps a header if `has_header`, and the whole lines after it as long as `keeps` them. The rest moves to the
// end of a file of the same name in the subfolder "undone". A file that keeps no line is removed.
absl::Status CutLines(const std::filesystem::path& path, bool has_header,
                      const std::function<bool(const std::string& line)>& keeps);

}  // namespace eagerpipe::monitor
