#pragma once

#include <string>
#include <vector>

#include "launch/console/console.h"
#include "runtime/train/console.h"

namespace eagerpipe {

// Rank 0 prints to standard output, and warns on standard error. The other ranks stay silent.
class TrainingConsole : public Console {
 public:
  // With `warnings_only`, standard output is left to the caller.
  explicit TrainingConsole(int rank, bool warnings_only = false)
      : warns_(rank == 0), prints_(rank == 0 && !warnings_only) {}

  void LogEvery(int64_t steps, int64_t steps_done) { progress_.PrintEvery(steps, steps_done); }

  void Print(const std::string& text) override;

  // Leaves out those that this process has printed before.
  void Warn(const std::vector<std::string>& warnings) override;

  void ShowStartUp(const Run& run, bool loads_checkpoint) override;
  void ShowStep(const Run& run, const StepRecord& record, int64_t last_step, bool stops) override;
  void ShowValidation(const std::string& when, const Validation& validation) override;
  void ShowSummary(const Run& run, const RunSummary& summary) override;

  // The progress line of `eval`, after `elapsed_ms`.
  void ShowSamplesDone(int64_t done, int64_t samples, double elapsed_ms);

 private:
  bool warns_, prints_;
  double smoothed_ms_ = 0;
  ProgressLine progress_;
};

}  // namespace eagerpipe
