#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "launch/run.h"
#include "runtime/profile/event_file.h"

namespace eagerpipe {

// A run's scalars for TensorBoard: its metrics, and the breakdown as a mean over ranks. Rank 0 writes them.
class ScalarLog {
 public:
  ScalarLog(Run& run, Peers& peers) : run_(run), peers_(peers) {}

  // Collective.
  absl::Status Open(int64_t first_step);

  // These only take note.
  void AddMetrics(const nlohmann::ordered_json& line);
  void AddTiming(const StepTiming& timing) { timings_.push_back(timing); }

  // Collective, since ranks add up their timings every few steps, or now if `all`. The status is this rank's.
  absl::Status Write(bool all);

 private:
  struct Scalar {
    std::string tag;
    int64_t step;
    double value;
  };

  void AverageTimings();

  Run& run_;
  Peers& peers_;
  std::optional<EventFile> file_;
  std::vector<Scalar> scalars_;
  std::vector<StepTiming> timings_;
};

}  // namespace eagerpipe
