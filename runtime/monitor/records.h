#pragma once

#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "runtime/monitor/alert_log.h"
#include "runtime/monitor/tables.h"
#include "runtime/report/event_file.h"

namespace eagerpipe::monitor {

// What rank 0 makes of all ranks' readings. Tables and curves are written by another thread, during the next
// step.
class Records {
 public:
  // The run goes on from `first_step`.
  Records(const std::filesystem::path& folder, const Labels& labels, int64_t first_step)
      : folder_(folder),
        labels_(labels),
        first_step_(first_step),
        alert_log_(folder, labels),
        tables_(folder, labels) {}

  // Takes what follows `step` out of the files, if there are any: a resumed run takes those steps again.
  static absl::Status Rewind(const std::filesystem::path& folder, int64_t step);

  // Adds what the console should say to `lines`. An error may be an earlier step's.
  absl::Status Add(int64_t step, StepReadings parts, const Config& config, std::vector<std::string>& lines);

  absl::Status ListNames() const;
  absl::Status WaitForFiles();
  std::vector<std::string> Recap() const { return alert_log_.Recap(); }

 private:
  absl::Status Write(int64_t step, const StepReadings& readings, const Config& config);

  std::filesystem::path folder_;
  Labels labels_;
  int64_t first_step_;
  AlertScanner scanner_;
  AlertLog alert_log_;
  Tables tables_;  // these two are the writing thread's
  std::optional<EventFile> events_;
  std::future<absl::Status> writing_;  // last, so that it ends before what it uses
};

}  // namespace eagerpipe::monitor
