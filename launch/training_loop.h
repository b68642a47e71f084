#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "launch/keeper.h"
#include "launch/monitoring.h"
#include "launch/profiling.h"
#include "launch/step_log.h"
#include "runtime/learning_rate.h"

namespace eagerpipe {

// The steps of `train`, with the evaluations and saves between them. All ranks take the same turns.
class TrainingLoop {
 public:
  // Goes from `start` to step `steps`. The references outlive this.
  TrainingLoop(const Settings& settings, Run& run, Keeper& keeper, Monitoring& monitoring,
               Profiling& profiling, Peers& peers, Progress start, int64_t steps, const LearningRate& rate)
      : settings_(settings),
        run_(run),
        keeper_(keeper),
        monitoring_(monitoring),
        profiling_(profiling),
        peers_(peers),
        progress_(start),
        steps_(steps),
        rate_(rate),
        scalars_(run, peers),
        log_(run, scalars_, steps) {}

  // Reads the first batch.
  absl::Status Begin();

  // Whether a step follows. An error, which `End` gives, also ends the steps.
  bool running() const { return status_.ok() && data_error_.ok() && !stops_; }
  const StepRecord& Step();

  // Returns once the last step taken is on the disk, even if the data then failed. A run that ends in
  // skipped steps fails, and does not save them.
  absl::Status End();

  int64_t step() const { return progress_.step; }
  bool finished() const { return step() >= steps_; }
  const std::optional<std::string>& stop_reason() const { return stop_reason_; }

 private:
  absl::Status TakeStep();
  absl::Status SkipsError() const;
  void LoadNextBatch();
  void SettleTiming();
  void AnnounceSaves();
  void Announce(const absl::StatusOr<std::vector<std::string>>& lines);
  bool IsDue(const std::optional<int64_t>& interval) const { return interval && step() % *interval == 0; }

  const Settings& settings_;
  Run& run_;
  Keeper& keeper_;
  Monitoring& monitoring_;
  Profiling& profiling_;
  Peers& peers_;
  Progress progress_;
  int64_t steps_;
  LearningRate rate_;
  ScalarLog scalars_;
  StepLog log_;
  std::optional<StepTiming> timing_;  // the latest that is known
  std::optional<std::string> stop_reason_;
  bool stops_ = false;
  bool exit_is_due_ = false, save_is_due_ = false;  // both wait for a step that is not skipped
  StepRecord record_;                               // of the last step
  absl::Status status_;
  absl::Status logged_;      // rank 0's, until the others hear of it
  absl::Status data_error_;  // ends the run, but leaves a state worth saving
  int64_t skips_in_a_row_ = 0;
  size_t announced_saves_ = 0;
};

}  // namespace eagerpipe
