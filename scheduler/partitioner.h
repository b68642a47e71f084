#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace eagerpipe {

// Stage s holds layers [cuts[s], cuts[s + 1]).
using Cuts = std::vector<int>;

int StageOfLayer(const Cuts& cuts, int layer);

// Whether layers [begin, end) fit the memory budget of `stage`.
using StageFits = std::function<bool(int stage, int begin, int end)>;

// Cuts a list of layers into runs so that the slowest stage is as fast as can be, and the others are even.
// The first layer stays on the first stage and the last on the last; stages between may be empty. Returns
// nothing if no split fits.
std::optional<Cuts> Partition(const std::vector<double>& layer_times, int stages, const StageFits& fits);

// The same, where everything fits.
Cuts EvenCuts(const std::vector<double>& layer_times, int stages);

}  // namespace eagerpipe
