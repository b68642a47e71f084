#pragma once

#include <vector>

#include "runtime/profile/measured_costs.h"

namespace eagerpipe {

// A measured step gives times for stages, not layers. This is the run's cost model, scaled to agree with
// them, so that it can price other cuts and schedules.
struct FittedMachine {
  MachineCosts machine;
  std::vector<double> slowness;  // by pipeline rank: its measured time over that of its layers on `machine`

  // The simulated step of a layout that was made for `machine`.
  double StepOf(const Layout& layout, int plan_index = 0) const;

  // The partitioner's cuts for these ranks.
  Cuts EvenCuts(const RunSpec& spec, const std::vector<int>& stage_rank) const;
};

FittedMachine FitMachine(const ProfiledRun& run, const MeasuredCosts& measured);

}  // namespace eagerpipe
