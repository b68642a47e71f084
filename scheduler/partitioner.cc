#include "scheduler/partitioner.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace eagerpipe {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

struct Split {
  double score = kImpossible;
  Cuts cuts;
};

// The split with the lowest score, among those with no stage slower than `slowest`. `extend` gives the score
// of a prefix with one more stage, and must not fall as its arguments rise.
template <typename Extend>
Split BestSplit(const std::vector<double>& time_before, int stages, const StageFits& fits, double slowest,
                Extend extend) {
  const int layers = static_cast<int>(time_before.size()) - 1;
  // score[s][n]: the first n layers on the first s stages.
  std::vector score(stages + 1, std::vector(layers + 1, kImpossible));
  std::vector last_cut(stages + 1, std::vector(layers + 1, 0));
  score[0][0] = 0;
  for (int stage = 0; stage < stages; ++stage) {
    const bool last = stage == stages - 1;
    for (int end = last ? layers : 1; end <= (last ? layers : layers - 1); ++end) {
      double& best = score[stage + 1][end];
      for (int begin = end; begin >= 0; --begin) {
        const double time = time_before[end] - time_before[begin];
        if (time > slowest || extend(0, time) > best) break;
        const double candidate = extend(score[stage][begin], time);
        if (candidate >= best || !fits(stage, begin, end)) continue;
        best = candidate;
        last_cut[stage + 1][end] = begin;
      }
    }
  }
  Split split{score[stages][layers], Cuts(stages + 1, layers)};
  for (int stage = stages; stage > 0; --stage) split.cuts[stage - 1] = last_cut[stage][split.cuts[stage]];
  return split;
}

}  // namespace

int StageOfLayer(const Cuts& cuts, int layer) {
  return static_cast<int>(std::ranges::upper_bound(cuts, layer) - cuts.begin()) - 1;
}

std::optional<Cuts> Partition(const std::vector<double>& layer_times, int stages, const StageFits& fits) {
  std::vector<double> time_before(layer_times.size() + 1);
  std::partial_sum(layer_times.begin(), layer_times.end(), time_before.begin() + 1);
  const Split fastest = BestSplit(time_before, stages, fits, kImpossible,
                                  [](double so_far, double time) { return std::max(so_far, time); });
  if (fastest.score == kImpossible) return std::nullopt;
  constexpr double kRoundingMargin = 1 + 1e-9;  // equal stages differ in the last bits of their sums
  return BestSplit(time_before, stages, fits, fastest.score * kRoundingMargin,
                   [](double so_far, double time) { return so_far + time * time; })
      .cuts;
}

Cuts EvenCuts(const std::vector<double>& layer_times, int stages) {
  return Partition(layer_times, stages, [](int, int, int) { return true; }).value();
}

}  // namespace eagerpipe
