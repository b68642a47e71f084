#include "scheduler/partitioner.h"

#include <rapidcheck.h>

#include <algorithm>
#include <numeric>

#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using testing::ElementsAre;

double TimeOfRun(const std::vector<double>& times, int begin, int end) {
  return std::accumulate(times.begin() + begin, times.begin() + end, 0.0);
}

// Tries every split.
double FastestByBruteForce(const std::vector<double>& times, int stages, const StageFits& fits, int stage = 0,
                           int begin = 0) {
  const int layers = static_cast<int>(times.size());
  if (stage == stages - 1) return fits(stage, begin, layers) ? TimeOfRun(times, begin, layers) : INFINITY;
  double best = INFINITY;
  for (int end = std::max(begin, 1); end < layers; ++end) {
    if (!fits(stage, begin, end)) continue;
    best = std::min(best, std::max(TimeOfRun(times, begin, end),
                                   FastestByBruteForce(times, stages, fits, stage + 1, end)));
  }
  return best;
}

bool AnythingFits(int /*stage*/, int /*begin*/, int /*end*/) { return true; }

TEST(Partitioner, FindsTheFastestSplitThatFits) {
  EXPECT_TRUE(rc::check([] {
    const int layers = *rc::gen::inRange(2, 12), stages = *rc::gen::inRange(1, 7),
              budget = *rc::gen::inRange(1, 8);
    const auto times = *rc::gen::container<std::vector<double>>(layers, rc::gen::element(0.0, 1.0, 2.0, 7.0));
    const StageFits fits = [=](int stage, int begin, int end) { return end - begin <= budget + stage; };
    const double best = FastestByBruteForce(times, stages, fits);
    const std::optional<Cuts> cuts = Partition(times, stages, fits);
    RC_ASSERT(cuts.has_value() == (best != INFINITY));
    if (!cuts) return;
    RC_ASSERT(std::ranges::is_sorted(*cuts) && StageOfLayer(*cuts, 0) == 0 &&
              StageOfLayer(*cuts, layers - 1) == stages - 1);
    RC_ASSERT(cuts->front() == 0 && cuts->back() == layers);
    for (int stage = 0; stage < stages; ++stage) {
      RC_ASSERT(fits(stage, (*cuts)[stage], (*cuts)[stage + 1]) &&
                TimeOfRun(times, (*cuts)[stage], (*cuts)[stage + 1]) <= best);
    }
  }));
}

TEST(Partitioner, EvensOutTheStagesThatDoNotBoundTheStep) {
  EXPECT_THAT(Partition({1, 1, 1, 1, 1, 1, 10}, 4, AnythingFits).value(), ElementsAre(0, 2, 4, 6, 7));
}

}  // namespace
}  // namespace eagerpipe
