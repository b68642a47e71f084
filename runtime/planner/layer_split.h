#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layers/config.h"
#include "scheduler/partitioner.h"

namespace eagerpipe {

// A split counts blocks per stage, in halves: a block's attention and MLP can part. The embedding goes with
// the first stage and the head with the last.

// "5,5,4.5,1.5"
absl::StatusOr<std::vector<double>> ParseLayerSplit(const std::string& text);

absl::StatusOr<Cuts> CutsOfSplit(const std::vector<double>& split, const ModelConfig& model, int stages);

std::vector<double> SplitOfCuts(const Cuts& cuts);

}  // namespace eagerpipe
