#pragma once

#include <future>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/train/run.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {

// The steps that a run leaves out of its medians.
inline constexpr int64_t kWarmUpSteps = 2;

struct ProfilingOptions {
  std::optional<int64_t> first_step, last_step;  // to trace; by default, a few after the warm-up
  bool may_start_after_end = false;              // of the run, whose length a checkpoint may have decided
};

// A run's trace.json, profile.json and report.html. They are written in the background as soon as the traced
// steps are over, so that a run that is killed leaves them, and the last two again at its end. All calls but
// `Keep` are collective.
class Profiling {
 public:
  // `run` outlives this.
  Profiling(const ProfilingOptions& options, Run& run) : options_(options), run_(run), peers_(run.peers()) {}

  // Refuses steps that cannot be traced. The run is laid out, and ends at `last_step` unless it resumes.
  absl::Status CheckSteps(int64_t last_step) const;

  // `step` steps have been taken before.
  void Start(int64_t step);

  // Takes the step that the profiler has just settled, if it is to be traced.
  void Keep();

  bool TraceEndsAt(int64_t step) const { return step == last_traced_; }
  void WriteInBackground();

  // After the last step has been settled. Rank 0 gets the diagnosis.
  absl::Status Finish(const std::vector<RankReport>& reports, nlohmann::ordered_json& diagnosis);

 private:
  int64_t DefaultSteps() const;
  bool HasChosenSteps() const { return options_.first_step || options_.last_step; }
  void CollectTrace(const std::vector<RankStep>& steps);
  void CollectShownStep();
  struct Facts;  // what the writer takes from the thread that trains
  Facts FactsOf(const std::vector<RankReport>& reports) const;
  absl::Status WriteFiles(Facts facts, nlohmann::ordered_json& diagnosis);

  ProfilingOptions options_;
  Run& run_;
  Peers& peers_;
  double started_ = 0;
  int64_t first_traced_ = 0, last_traced_ = 0;
  std::vector<RankStep> kept_;  // this rank's, until they are collected
  bool needs_trace_ = true, shows_chosen_step_ = false;

  // Rank 0's. They belong to the background thread until it has been joined.
  std::vector<GridStep> unwritten_trace_;
  GridStep shown_;
  std::future<void> writing_;
};

}  // namespace eagerpipe
