#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/manifest.h"
#include "runtime/report/event_file.h"
#include "runtime/train/run.h"
#include "runtime/train/validation.h"

namespace eagerpipe {

struct StepRecord {
  Progress progress;  // after the step
  double learning_rate = 0;
  StepResult result;
  double step_ms = 0;
  bool is_last = false;                          // of the whole run, however often it stops on the way
  std::optional<Validation> validation;          // after the update
  std::optional<Validation> initial_validation;  // before the first step on this data

  // This rank's breakdowns. Ranks work a step out during the next one's update, so `timing` is known only
  // where the run pauses anyway, as at its end. `previous_timing` is the step before's.
  std::optional<StepTiming> timing, previous_timing;
};

// A run's metrics.jsonl, and its scalars for TensorBoard: the same metrics, and each step's breakdown as a
// mean over ranks. Rank 0 writes both. Only `Open` agrees on its status.
class MetricsLog {
 public:
  // `run` outlives this.
  explicit MetricsLog(Run& run) : run_(run), peers_(run.peers()) {}

  // Collective.
  absl::Status Open(int64_t first_step);

  // Appends a line to metrics.jsonl. Its scalars wait for `WriteScalars`, as the timings do.
  absl::Status AddStep(const StepRecord& record);
  void AddTiming(const StepTiming& timing) { timings_.push_back(timing); }

  // Collective: the ranks all-reduce their timings every few steps, or now if `all`.
  absl::Status WriteScalars(bool all);

 private:
  struct Scalar {
    std::string tag;
    int64_t step;
    double value;
  };

  void AddScalars(const Validation& validation, int64_t step);
  void AddExpertLoads(const StepRecord& record, nlohmann::ordered_json& line);
  void AverageTimings();

  Run& run_;
  Peers& peers_;
  std::optional<EventFile> file_;
  std::vector<Scalar> scalars_;
  std::vector<StepTiming> timings_;
};

}  // namespace eagerpipe
