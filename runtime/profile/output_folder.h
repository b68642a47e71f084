#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace eagerpipe {

// Where rank 0 writes a run's records.
class OutputFolder {
 public:
  // Without a `path`, makes a new folder under runs/. Records of an earlier run are moved to a subfolder.
  static absl::StatusOr<OutputFolder> Create(const std::optional<std::string>& path);

  const std::filesystem::path& path() const { return path_; }
  const std::optional<std::filesystem::path>& earlier_run() const { return earlier_run_; }

  absl::Status Write(const std::string& name, const std::string& text) const;

  // Adds a line to metrics.jsonl, and flushes it.
  absl::Status AppendMetrics(const nlohmann::ordered_json& line);

 private:
  absl::Status MoveEarlierRunAside();

  std::filesystem::path path_;
  std::optional<std::filesystem::path> earlier_run_;
  std::ofstream metrics_;
};

// Numbers keep full precision, and bytes that are not UTF-8 are replaced. `indent` -1 gives one line.
std::string JsonText(const nlohmann::ordered_json& json, int indent);

}  // namespace eagerpipe
