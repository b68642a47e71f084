#pragma once

#include <string>
#include <vector>

#include "runtime/layout.h"
#include "runtime/run_spec.h"

// Words about a run, shared by the start-up table and `plan`.
namespace eagerpipe {

std::string PrecisionName(const RunSpec& spec);

// Lines on the model, the batch and the schedule. `weights` says where they come from, as in "random".
std::string DescribeRun(const std::string& model_name, const char* weights, const RunSpec& spec);

// Rank 0's value, then any others with their ranks.
std::string DescribeByRank(const std::vector<std::string>& values);

// As in "embedding + 4.5 blocks".
std::string DescribeLayers(const RunSpec& spec, const Layout& layout, int rank);

}  // namespace eagerpipe
