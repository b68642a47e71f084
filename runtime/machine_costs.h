#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/run_spec.h"
#include "scheduler/partitioner.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// What a run's parts take on some machine, in milliseconds: predicted from a data sheet, or measured.
struct MachineCosts {
  std::array<StageCost, 4>
      layers;          // by LayerKind, for one micro-batch, with its collectives and without recompute
  double latency = 0;  // of a message
  double update_per_parameter = 0;
  double replicas_per_byte = 0;  // of a gather or a sum among them, for each byte of its whole

  // Ranks on one GPU share its power, so each runs faster by this share for every share of the time that they
  // idle.
  double idle_speedup = 0;
};

// Where a run is cut and placed.
struct Staging {
  std::vector<int> stage_rank;
  Cuts cuts;
  std::vector<bool> recompute;  // by stage

  int stages() const { return static_cast<int>(stage_rank.size()); }
};

// The costs of any staging of one run.
class StagingCosts {
 public:
  // `spec` outlives this.
  StagingCosts(const RunSpec& spec, const MachineCosts& machine);

  StageCost OfLayer(int layer, bool recompute) const;
  std::vector<double> LayerTimes(bool recompute) const;
  Costs Of(const Staging& staging) const;

 private:
  const RunSpec& spec_;
  MachineCosts machine_;
  std::vector<int64_t> layer_parameters_,
      layer_gradients_;  // on one tensor rank; only the second counts a tied copy
};

// As costs.json, which says what they were measured for. Reading refuses another model, micro-batch or
// precision.
nlohmann::ordered_json CostsToJson(const MachineCosts& costs, const RunSpec& spec);
absl::StatusOr<MachineCosts> CostsFromJson(const nlohmann::json& json, const RunSpec& spec);

}  // namespace eagerpipe
