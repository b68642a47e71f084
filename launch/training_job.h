#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "launch/training_loop.h"

namespace eagerpipe {

// A run of `train`, from its flags to its last record. All calls are collective.
class TrainingJob {
 public:
  // Ready for its first step. `peers` outlives the result.
  static absl::StatusOr<std::unique_ptr<TrainingJob>> Start(const Settings& given, Peers& peers);

  // Whether a step follows. An error, which `Finish` gives, also ends the steps.
  bool running() const { return loop_->running(); }
  const StepRecord& Step() { return loop_->Step(); }

  // Saves, exports and writes the last records. A Cancelled status means "saved, unfinished".
  absl::Status Finish();

  Run& run() { return run_; }

 private:
  TrainingJob(Settings settings, Peers& peers)
      : settings_(std::move(settings)),
        run_(kTrain, settings_, peers),
        keeper_(settings_, run_, peers),
        monitoring_(settings_, run_, peers),
        profiling_(settings_, run_, peers) {}

  Settings settings_;  // with those that come from the checkpoint
  Run run_;
  Keeper keeper_;
  Monitoring monitoring_;
  Profiling profiling_;
  int64_t steps_ = 0;
  std::optional<TrainingLoop> loop_;
};

}  // namespace eagerpipe
