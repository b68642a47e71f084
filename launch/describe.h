#pragma once

#include <string>

#include "runtime/layout.h"
#include "runtime/run_spec.h"

// Words about a run, shared by the start-up table and `plan`.
namespace eagerpipe {

std::string PrecisionName(const RunSpec& spec);

// Lines on the model, the batch and the schedule.
std::string DescribeRun(const std::string& model_name, bool pretrained, const RunSpec& spec);

// As in "embedding + 4.5 blocks".
std::string DescribeLayers(const RunSpec& spec, const Layout& layout, int rank);

}  // namespace eagerpipe
