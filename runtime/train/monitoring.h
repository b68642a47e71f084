#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/train/run.h"

namespace eagerpipe {

namespace monitor {
class Monitor;
}

// Drives the tensor monitor from its file, which may be edited during the run. Calls are collective, come in
// the order below, and watch nothing without a file.
class Monitoring {
 public:
  // `run` and `console` outlive this.
  Monitoring(std::optional<std::string> file, Run& run, Console& console);
  ~Monitoring();

  // Once the run is laid out: refuses a bad file before the slow part.
  absl::Status Prepare();

  // Once the trainer and the output folder exist. `step` steps have been taken before.
  absl::Status Start(int64_t step);

  void BeforeStep(int64_t step);

  // Once the step's update has finished.
  absl::Status AfterStep(int64_t step, bool saves);

  // After the last step, however the run ends.
  absl::Status Finish();

 private:
  absl::Status TakeEdit(int64_t step, std::vector<std::string>& lines);
  void Print(const std::vector<std::string>& lines);

  std::optional<std::string> file_;
  Run& run_;
  Console& console_;
  Peers& peers_;
  std::unique_ptr<monitor::Monitor> monitor_;
  absl::StatusOr<std::string> text_;  // as rank 0 last found it; the others' is the first
  bool is_editable_ = false;          // on rank 0; a pipe is not
};

}  // namespace eagerpipe
