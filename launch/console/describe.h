#pragma once

#include <string>
#include <vector>

#include "runtime/engine/cluster.h"
#include "runtime/engine/run_spec.h"
#include "runtime/train/run.h"

// Words about a run, shared by the commands.
namespace eagerpipe {

// Lines on the model, the batch and the schedule. `weights` says where they come from, as in "random".
std::string DescribeRun(const std::string& model_name, const char* weights, const RunSpec& spec);

// Rank 0's value, then any others with their ranks.
std::string DescribeByRank(const std::vector<std::string>& values);

// The rows of a table of each rank's host and device.
std::vector<std::vector<std::string>> PlacementRows(const Cluster& cluster);

// The start-up table of `train`, `eval` and `bench`.
std::string StartUpText(const Run& run, bool loads_checkpoint);

}  // namespace eagerpipe
