#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "launch/console.h"
#include "launch/scalar_log.h"
#include "runtime/checkpoint/manifest.h"

namespace eagerpipe {

struct StepRecord {
  Progress progress;  // after the step
  double learning_rate = 0;
  StepResult result;
  double step_ms = 0;
  std::optional<double> validation_loss;

  // This rank's breakdowns. Ranks work a step out during the next one's update, so `timing` is known only
  // where the run pauses anyway, as at its end. `previous_timing` is the step before's.
  std::optional<StepTiming> timing, previous_timing;
};

// Rank 0's record of each step: a line of metrics.jsonl, its scalars, and the progress line. Other ranks' do
// nothing.
class StepLog {
 public:
  StepLog(Run& run, ScalarLog& scalars, int64_t steps) : run_(run), scalars_(scalars), steps_(steps) {}

  absl::Status Add(const StepRecord& record, bool is_last);

  // Prints a line that stays.
  void Say(const std::string& line);

 private:
  Run& run_;
  ScalarLog& scalars_;
  int64_t steps_;
  double smoothed_ms_ = 0;
  ProgressLine progress_;
};

}  // namespace eagerpipe
