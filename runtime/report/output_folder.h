#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/stopwatch.h"

namespace eagerpipe {

inline constexpr const char *kMetricsFile = "metrics.jsonl", *kProfileFile = "profile.json",
                            *kReportFile = "report.html";

// Which run's records these are. Runs go by the names in their checkpoints.
struct Lineage {
  std::string run;      // empty if it will never be resumed
  std::string parent;   // the run whose checkpoint it resumes, which may be itself
  int64_t step = 0;     // that checkpoint's
  std::string records;  // the output folder that the checkpoint names
};

// Makes the folder. While the result lives, other runs are refused it.
using OutputLock = std::shared_ptr<const void>;
absl::StatusOr<OutputLock> LockOutputFolder(const std::filesystem::path& path, Seconds patience);

// Whether a run of `train` has taken a step there, or has claimed the folder for its checkpoints' records.
bool HoldsTrainingRecords(const std::filesystem::path& path);

// Where rank 0 writes a run's records.
class OutputFolder {
 public:
  // Without a `path`, a run that continues keeps its folder, and another gets a new one under runs/. Another
  // run's records are moved to a subfolder. The metrics of the parent are kept up to its checkpoint.
  static absl::StatusOr<OutputFolder> Create(const std::optional<std::string>& path, const Lineage& lineage);

  const std::filesystem::path& path() const { return path_; }
  const std::optional<std::filesystem::path>& earlier_run() const { return earlier_run_; }

  absl::Status Write(const std::string& name, const std::string& text) const;

  // Adds a line to metrics.jsonl, and flushes it.
  absl::Status AppendMetrics(const nlohmann::ordered_json& line);

 private:
  absl::Status TakeOver(const Lineage& lineage);
  absl::Status MoveEarlierRunAside();
  absl::Status CutMetricsAfter(int64_t step, bool keep_rest);

  std::filesystem::path path_;
  std::optional<std::filesystem::path> earlier_run_;
  std::ofstream metrics_;
};

// The folders' own names, or their paths if those would repeat.
std::vector<std::string> NamesOfRuns(const std::vector<std::filesystem::path>& folders);

}  // namespace eagerpipe
