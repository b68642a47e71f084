#pragma once

#include <future>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/run.h"

namespace eagerpipe {

// The steps that a run leaves out of its medians.
inline constexpr int64_t kWarmUpSteps = 2;

// A run's trace.json, profile.json and report.html. They are written in the background as soon as the traced
// steps are over, so that a run that is killed leaves them, and the last two again at its end. All calls but
// `Keep` are collective.
class Profiling {
 public:
  // The references outlive this.
  Profiling(const Settings& settings, Run& run, Peers& peers)
      : settings_(settings), run_(run), peers_(peers) {}

  // Refuses steps that cannot be traced. The run is laid out, and ends at `last_step` unless it resumes.
  absl::Status CheckFlags(int64_t last_step) const;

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
  bool HasChosenSteps() const { return settings_.profile_step_start || settings_.profile_step_end; }
  void CollectTrace(const std::vector<RankStep>& steps);
  void CollectShownStep();
  struct Facts;  // what the writer takes from the thread that trains
  Facts FactsOf(const std::vector<RankReport>& reports) const;
  absl::Status WriteFiles(Facts facts, nlohmann::ordered_json& diagnosis);

  const Settings& settings_;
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
