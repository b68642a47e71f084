#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "runtime/profile/rank_step.h"

namespace eagerpipe {

// B is I and W in one job, between which there is no event.
enum class ComputeKind : uint8_t { kForward, kBackward, kInputGrad, kWeightGrad, kOptimizer };
enum class Traffic : uint8_t { kActivations, kGradients, kTiedWeights, kTensorParallel, kDataParallel };
// Keys of the JSON files, in the order of the enums.
inline constexpr std::array kComputeNames = {"forward", "backward", "input_grad", "weight_grad", "optimizer"};
inline constexpr std::array kTrafficNames = {"activations", "gradients", "tied_weights", "tensor_group",
                                             "replicas"};

// One rank's step, from device events. Compute, exposed communication and idle time add up to the step.
struct StepTiming {
  int64_t step = 0;
  double step_ms = 0;
  double compute_ms = 0;       // jobs and the optimizer, without their collectives
  double exposed_comm_ms = 0;  // its data was on the wire, and it did not compute
  double hidden_comm_ms = 0;   // on the wire beside compute
  double idle_ms = 0;

  // The parts of those. Kinds of traffic that are on the wire together share the time equally.
  std::array<double, kComputeNames.size()> compute{};
  std::array<double, kTrafficNames.size()> exposed{}, hidden{};
  double data_wait_ms = 0;        // idle while its host read the batch
  double collective_wait_ms = 0;  // idle until a collective's last member came
};

// `rank` is a pipeline-parallel rank.
StepTiming BreakDown(const RankStep& step, const Plan& plan, int rank);

// The step of median length, so that its parts still add up. `steps` is not empty.
StepTiming MedianStep(std::vector<StepTiming> steps);

// Adds the keys of a rank in summary.json.
void AddTiming(const StepTiming& timing, nlohmann::ordered_json& json);

}  // namespace eagerpipe
