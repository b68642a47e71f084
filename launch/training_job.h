#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "launch/training_loop.h"

namespace eagerpipe {

// A run of `train`, from its flags to its last record. All calls are collective.
class TrainingJob {
 public:
  // Ready for its first step. `settings` and `peers` outlive the result.
  static absl::StatusOr<std::unique_ptr<TrainingJob>> Start(const Settings& settings, Peers& peers);

  // Whether a step follows. An error, which `Finish` gives, also ends the steps.
  bool running() const { return loop_->running(); }
  const StepRecord& Step() { return loop_->Step(rate_); }

  // Saves, exports and writes the last records. A Cancelled status means "saved, unfinished".
  absl::Status Finish();

  Run& run() { return run_; }

 private:
  TrainingJob(const Settings& settings, Peers& peers)
      : settings_(settings),
        run_(kTrain, settings, peers),
        keeper_(settings, run_, peers),
        monitoring_(settings, run_, peers),
        profiling_(settings, run_, peers) {}

  const Settings& settings_;
  Run run_;
  Keeper keeper_;
  Monitoring monitoring_;
  Profiling profiling_;
  int64_t steps_ = 0;
  LearningRate rate_;
  std::optional<TrainingLoop> loop_;
};

}  // namespace eagerpipe
