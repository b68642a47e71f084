#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/engine/execution_plan.h"
#include "runtime/engine/run_spec.h"
#include "scheduler/partitioner.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// What a run's parts take on some machine, in milliseconds: predicted from a data sheet, or measured.
struct MachineCosts {
  // Like `ModelConfig::specs`: for one job, with its collectives and without recompute.
  std::vector<StageCost> layers;
  double latency = 0;  // of a message
  double update_per_parameter = 0;
  double dp_ms_per_byte = 0;  // of a data-parallel all-gather or reduce-scatter, for each byte of its whole

  // Ranks on one GPU share its power, so each runs faster by this share for every share of the time that they
  // idle.
  double idle_speedup = 0;
};

// The costs of any staging of one run.
class StagingCosts {
 public:
  // `spec` outlives this.
  StagingCosts(const RunSpec& spec, const MachineCosts& machine);

  StageCost OfLayer(int layer, Recompute recompute) const;
  std::vector<double> LayerTimes(Recompute recompute) const;
  Costs Of(const Staging& staging) const;

 private:
  const RunSpec& spec_;
  MachineCosts machine_;
  // By spec, then `Recompute`: how much of the forward pass's time the backward pass takes again.
  std::vector<std::array<double, kRecomputes.size()>> recomputed_shares_;
  // Of what trains, on one tensor-parallel rank. Only the second counts an alias.
  std::vector<int64_t> layer_parameters_, layer_gradients_;
};

// As costs.json, which says what they were measured for. Reading refuses another model, micro-batch or
// precision.
nlohmann::ordered_json CostsToJson(const MachineCosts& costs, const RunSpec& spec);
absl::StatusOr<MachineCosts> CostsFromJson(const nlohmann::json& json, const RunSpec& spec);
absl::StatusOr<int> SlicesOfCosts(const nlohmann::json& json);

}  // namespace eagerpipe
