#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/run.h"

namespace eagerpipe {

// --monitor. Calls are collective, come in the order below, and do nothing without that flag.
class Monitoring {
 public:
  // The references outlive this.
  Monitoring(const Settings& /*settings*/, Run& /*run*/, Peers& /*peers*/) {}

  // Once the run is laid out: refuses a bad file before the slow part.
  absl::Status Prepare() { return absl::OkStatus(); }

  // Once the trainer and the output folder exist. `step` steps have been taken before.
  absl::Status Start(int64_t /*step*/) { return absl::OkStatus(); }

  void BeforeStep(int64_t /*step*/) {}

  // Once the step's update has finished. Gives lines for rank 0 to print.
  absl::StatusOr<std::vector<std::string>> AfterStep(int64_t /*step*/) { return std::vector<std::string>(); }

  // After the last step, however the run ends.
  absl::StatusOr<std::vector<std::string>> Finish() { return std::vector<std::string>(); }
};

}  // namespace eagerpipe
