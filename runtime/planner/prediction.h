#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/planner/device_model.h"
#include "runtime/planner/layout.h"

namespace eagerpipe {

// The hosts that a run is predicted for.
struct TargetMachine {
  DeviceModel device;
  int gpus_per_host = 8;
  std::optional<int64_t> memory_limit_bytes;        // of each rank's arena, in place of the device's memory
  std::optional<std::filesystem::path> costs_file;  // a costs.json or its folder, in place of the data sheet
};

// The same times for every stage, in any unit.
struct UniformCosts {
  StageCost stage;
  double latency = 0;
};

// A plan and its simulation. One of a schedule alone has no model, and so no `spec` or `layout`.
struct Prediction {
  Schedule schedule;
  Plan plan;
  Timeline timeline;
  std::optional<RunSpec> spec;
  std::optional<Layout> layout;
  absl::Status fits;
  std::optional<int64_t> room_bytes;  // for each rank's arena; unknown on the CPU
  std::string assumptions;            // of a data sheet's costs

  // It needs a model.
  double TokensPerSecond() const {
    return static_cast<double>(spec->tokens_per_step()) * 1e3 / timeline.step;
  }
};

// What `spec` has to fit. A CPU run has nothing, unless there is a limit.
std::vector<MemoryBudget> BudgetsOn(const TargetMachine& machine, const RunSpec& spec);

// The links that a prediction takes `machine` to have.
LinkSpeeds SpeedsOn(const TargetMachine& machine, const RunSpec& spec);

// Lays the run out and simulates a step. Saying why a layout does not fit takes longer than finding that it
// does not, so `fits` has a message only with `explain_misfit`.
absl::StatusOr<Prediction> PredictRun(RunSpec spec, const TargetMachine& machine, bool explain_misfit);

// The schedule of `spec` alone, which needs no model.
absl::StatusOr<Prediction> PredictSchedule(const RunSpec& spec, const UniformCosts& costs);

// The same layout and schedule, simulated at other costs.
absl::StatusOr<Prediction> WithUniformCosts(Prediction prediction, const UniformCosts& costs);

}  // namespace eagerpipe
