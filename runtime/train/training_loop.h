#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/engine/learning_rate.h"
#include "runtime/train/checkpointer.h"
#include "runtime/train/console.h"
#include "runtime/train/metrics_log.h"
#include "runtime/train/monitoring.h"
#include "runtime/train/profiling.h"
#include "runtime/train/resume.h"
#include "runtime/train/run.h"

namespace eagerpipe {

// Where a run ends, and its learning rate on the way.
struct Horizon {
  int64_t last_step = 0;
  LearningRate rate;
};

struct TrainingOptions {
  // Called again once the checkpoint is loaded, since damage may force the run back to an older one.
  std::function<absl::StatusOr<Horizon>(const Resume&, const Run&)> find_horizon;
  bool last_step_is_given = false;  // or else it follows from `epochs`
  double epochs = 1;

  std::optional<int64_t> eval_interval, save_interval, exit_interval;  // in steps
  std::optional<double> save_interval_mins;

  // Only for a run that saves: why this rank has been asked to stop, or else an empty string; and a sentence
  // that tells the user how to ask.
  std::function<std::string()> stop_reason;
  std::string how_to_stop;

  CheckpointOptions checkpoints;
  ProfilingOptions profiling;
  std::optional<std::string> monitor_file;
};

// A training run from its checkpoint to its last record: the steps, with evaluations and saves between them.
//
//   EP_RETURN_IF_ERROR(loop.Start());
//   while (loop.running()) loop.Step();
//   return loop.Finish();
//
// The three calls are collective, and all ranks take the same decisions.
class TrainingLoop {
 public:
  // Without a `save_folder` it saves no checkpoints.
  TrainingLoop(TrainingOptions options, std::unique_ptr<Run> run, Resume resume,
               std::optional<SaveFolder> save_folder, std::unique_ptr<Console> console);

  // Refuses whatever would fail later, builds the trainer, loads the checkpoint, takes the initial validation
  // loss and reads the first batch.
  absl::Status Start();

  // Whether a step follows. An error, which `Finish` gives, also ends the steps.
  bool running() const { return save_error_.ok() && run_error_.ok() && !stops_; }

  const StepRecord& Step();

  // Saves the last step taken, even if the data then failed; exports; and writes the last records. A run that
  // ends in skipped steps fails, and does not save them. A Cancelled status means "saved, unfinished".
  absl::Status Finish();

  Run& run() { return *run_; }

 private:
  int64_t step() const { return progress_.step; }
  bool finished() const { return step() >= horizon_.last_step; }
  bool IsDue(const std::optional<int64_t>& interval) const { return interval && step() % *interval == 0; }

  // The parts of `Start`.
  absl::Status CheckEnding();
  absl::Status LoadState();
  std::string SavingNote() const;
  std::string NotesOnSteps() const;

  // Of `Step`.
  absl::Status PollRequests();
  void LoadNextBatch();
  void SettleTiming();
  absl::StatusOr<Validation> ValidateNow(const std::string& when);
  void Evaluate();
  void AnnounceSaves();

  // Of `Finish`.
  absl::Status SaveLastStep();
  absl::Status SkippedStepsError() const;
  absl::Status Summarize();
  absl::Status ReportEarlyStop();

  TrainingOptions options_;
  std::unique_ptr<Console> console_;
  std::unique_ptr<Run> run_;
  Peers& peers_;
  Resume resume_;
  Checkpointer checkpointer_;
  Monitoring monitoring_;
  Profiling profiling_;
  MetricsLog metrics_;

  Horizon horizon_;
  Progress progress_;
  StepRecord record_;                             // of the last step
  std::optional<StepTiming> timing_;              // the latest that is known
  std::optional<Validation> initial_validation_;  // until the first step records it
  int64_t skips_in_a_row_ = 0;
  size_t announced_saves_ = 0;

  bool exit_is_due_ = false, save_is_due_ = false;  // both wait for a step that is not skipped
  bool stops_ = false;
  std::optional<std::string> stop_reason_;  // from outside

  absl::Status save_error_;  // ends the run, with no further save
  absl::Status run_error_;   // of the data, the records or the monitor: ends the run, which still saves
  absl::Status log_error_;   // rank 0's alone, until the next batch's read passes it on
};

}  // namespace eagerpipe
