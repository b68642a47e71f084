#include "tests/support/random_schedule.h"

#include <algorithm>
#include <random>
#include <vector>

namespace eagerpipe {

Schedule RandomSchedule(int ranks, int stages, int micro_batches, uint64_t seed, int slices) {
  std::mt19937_64 random(seed);
  Schedule schedule{
      .micro_batches = micro_batches, .jobs = std::vector<std::vector<Job>>(ranks), .slices = slices};
  for (int stage = 0; stage < stages; ++stage) {
    schedule.stage_rank.push_back(stage < ranks ? stage : static_cast<int>(random() % ranks));
  }
  std::ranges::shuffle(schedule.stage_rank, random);

  std::vector<int> forwards(stages), input_grads(stages), weight_grads(stages);  // jobs done
  while (true) {
    std::vector<Job> ready;
    for (int stage = 0; stage < stages; ++stage) {
      if (forwards[stage] < (stage == 0 ? schedule.units() : forwards[stage - 1])) {
        ready.push_back(Job::AtTurn(stage, JobKind::kForward, forwards[stage], slices));
      }
      if (input_grads[stage] <
          (stage == stages - 1 ? forwards[stage] / slices * slices : input_grads[stage + 1])) {
        const bool whole = weight_grads[stage] == input_grads[stage] && random() % 2 == 0;
        ready.push_back(
            Job::AtTurn(stage, whole ? JobKind::kBackward : JobKind::kInputGrad, input_grads[stage], slices));
      }
      if (weight_grads[stage] < input_grads[stage])
        ready.push_back(Job::AtTurn(stage, JobKind::kWeightGrad, weight_grads[stage], slices));
    }
    if (ready.empty()) return schedule;
    const Job job = ready[random() % ready.size()];
    schedule.jobs[schedule.stage_rank[job.stage]].push_back(job);
    forwards[job.stage] += job.IsForward() ? 1 : 0;
    input_grads[job.stage] += job.ComputesInputGrad() ? 1 : 0;
    weight_grads[job.stage] += job.ComputesWeightGrad() ? 1 : 0;
  }
}

}  // namespace eagerpipe
