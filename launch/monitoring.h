#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/run.h"

namespace eagerpipe {

namespace monitor {
class Monitor;
}

// --monitor: its file, and edits to it. Calls are collective, come in the order below, and watch nothing
// without that flag.
class Monitoring {
 public:
  // The references outlive this.
  Monitoring(const Settings& settings, Run& run, Peers& peers);
  ~Monitoring();

  // Once the run is laid out: refuses a bad file before the slow part.
  absl::Status Prepare();

  // Once the trainer and the output folder exist. `step` steps have been taken before.
  absl::Status Start(int64_t step);

  void BeforeStep(int64_t step);

  // Once the step's update has finished. Gives lines for rank 0 to print.
  absl::StatusOr<std::vector<std::string>> AfterStep(int64_t step, bool saves);

  // After the last step, however the run ends.
  absl::StatusOr<std::vector<std::string>> Finish();

 private:
  absl::Status TakeEdit(int64_t step, std::vector<std::string>& lines);

  const Settings& settings_;
  Run& run_;
  Peers& peers_;
  std::unique_ptr<monitor::Monitor> monitor_;
  absl::StatusOr<std::string> text_;  // as rank 0 last found it; the others' is the first
  bool is_editable_ = false;          // on rank 0; a pipe is not
};

}  // namespace eagerpipe
