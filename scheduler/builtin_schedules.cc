#include "scheduler/builtin_schedules.h"

#include <algorithm>
#include <functional>

namespace eagerpipe {
namespace {

Schedule WarmUpThenAlternate(int ranks, int micro_batches, const std::function<int(int stage)>& warm_up) {
  Schedule schedule{.micro_batches = micro_batches};
  for (int stage = 0; stage < ranks; ++stage) {
    schedule.stage_rank.push_back(stage);
    std::vector<Job>& jobs = schedule.jobs.emplace_back();
    int forwards = 0;
    for (int backward = 0; backward < micro_batches; ++backward) {
      while (forwards < std::min(micro_batches, backward + warm_up(stage))) {
        jobs.push_back({stage, JobKind::kForward, forwards++});
      }
      jobs.push_back({stage, JobKind::kBackward, backward});
    }
  }
  return schedule;
}

}  // namespace

Schedule FThenB(int ranks, int micro_batches) {
  return WarmUpThenAlternate(ranks, micro_batches, [=](int) { return micro_batches; });
}

Schedule OneFOneB(int ranks, int micro_batches) {
  return WarmUpThenAlternate(ranks, micro_batches, [=](int stage) { return ranks - stage; });
}

Schedule Eager1F1B(int ranks, int micro_batches) {
  return WarmUpThenAlternate(ranks, micro_batches, [=](int stage) { return 2 * (ranks - stage) - 1; });
}

}  // namespace eagerpipe
