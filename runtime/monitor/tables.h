#pragma once

#include <array>
#include <filesystem>
#include <span>

#include "absl/status/status.h"
#include "runtime/monitor/config.h"
#include "runtime/monitor/labels.h"

namespace eagerpipe::monitor {

// The CSV files: <kind>_<first step>-<last step>.csv. A file's columns never change, so other statistics
// start another.
class Tables {
 public:
  Tables(std::filesystem::path folder, const Labels& labels) : folder_(std::move(folder)), labels_(labels) {}

  // Takes the rows after `step` out of a resumed run's files.
  static absl::Status Rewind(const std::filesystem::path& folder, int64_t step);

  absl::Status Add(int64_t step, std::span<const Reading> readings, const Config& config);

 private:
  struct OpenTable {
    std::filesystem::path path;
    std::string header;
    int64_t last_step = 0;
  };

  absl::Status Append(Kind kind, int64_t step, const std::string& rows, const Config& config);

  std::filesystem::path folder_;
  Labels labels_;
  std::array<OpenTable, kKinds> tables_;
};

}  // namespace eagerpipe::monitor
