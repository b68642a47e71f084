#pragma once

#include <map>
#include <vector>

#include "comm/links.h"
#include "runtime/profile/critical_path.h"

namespace eagerpipe {

// A measured step in the simulator's terms.
struct MeasuredCosts {
  // Means over the micro-batches, on the slowest of the ranks that share a stage. The simulator has one
  // latency: this is the one, between the fastest link's and the slowest's, that comes closest to the step.
  Costs costs;
  double step_ms = 0;
  double simulated_ms = 0;  // of the run's plan at `costs`

  std::vector<double> compute_ms;  // by rank: in its jobs, outside their collectives
  std::vector<double> noise;       // by pipeline rank: the standard error of its costs, as a share of them
  std::map<Route, double> links;   // each one's median latency

  // A simulated step, with what the simulator leaves out of the measured one: data, and the host's gaps.
  double Corrected(double simulated) const;
};

MeasuredCosts CostsOfStep(const ProfiledRun& run, const GridStep& step, const std::vector<PathSegment>& path);

}  // namespace eagerpipe
