#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/monitor/alerts.h"
#include "runtime/monitor/labels.h"

namespace eagerpipe::monitor {

// Names each step's first bad tensor: on the console, in anomalies.jsonl, and for the run's first under each
// rule in first_anomaly.json.
class AlertLog {
 public:
  AlertLog(std::filesystem::path folder, const Labels& labels)
      : folder_(std::move(folder)), labels_(labels) {}

  // Takes the alerts after `step` out of a resumed run's files.
  static absl::Status Rewind(const std::filesystem::path& folder, int64_t step);

  // Adds what the console should say to `lines`.
  absl::Status Add(int64_t step, const StepAlerts& alerts, bool to_files, std::vector<std::string>& lines);

  // For the end of a run, whose first alerts may have scrolled away.
  std::vector<std::string> Recap() const;

 private:
  struct Tally {
    int64_t steps = 0;
    std::string first;
    bool is_on_file = false;
  };

  std::filesystem::path folder_;
  Labels labels_;
  std::array<Tally, kRuleNames.size()> tallies_;
};

}  // namespace eagerpipe::monitor
