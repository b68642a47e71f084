#include "scheduler/schedule.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

// How far a (stage, micro-batch) pair has come.
enum class Progress : uint8_t { kNothing, kForwardDone, kInputGradDone, kFinished };

Progress ProgressNeeded(const Job& job) {
  if (job.IsForward()) return Progress::kNothing;
  return job.ComputesInputGrad() ? Progress::kForwardDone : Progress::kInputGradDone;
}

Progress ProgressAfter(const Job& job) {
  if (job.IsForward()) return Progress::kForwardDone;
  return job.ComputesWeightGrad() ? Progress::kFinished : Progress::kInputGradDone;
}

JobKind NextKind(Progress progress) {
  switch (progress) {
    case Progress::kNothing:
      return JobKind::kForward;
    case Progress::kForwardDone:
      return JobKind::kBackward;
    case Progress::kInputGradDone:
    case Progress::kFinished:
      return JobKind::kWeightGrad;
  }
  std::abort();
}

}  // namespace

std::string ToString(const Job& job) {
  return absl::StrFormat("%d%c%d", job.stage, static_cast<char>(job.kind), job.micro_batch);
}

Schedule ForwardsOf(const Schedule& schedule) {
  Schedule forwards = schedule;
  forwards.forward_only = true;
  for (std::vector<Job>& jobs : forwards.jobs) {
    std::erase_if(jobs, [](const Job& job) { return !job.IsForward(); });
  }
  return forwards;
}

bool DefersWeightGrads(const Schedule& schedule) {
  return std::ranges::any_of(schedule.jobs, [](const std::vector<Job>& jobs) {
    return std::ranges::find(jobs, JobKind::kWeightGrad, &Job::kind) != jobs.end();
  });
}

std::vector<int> PeakLiveByStage(const Schedule& schedule) {
  std::vector<int> live(schedule.stages()), peaks(schedule.stages());
  for (const std::vector<Job>& jobs : schedule.jobs) {
    for (const Job& job : jobs) {
      if (job.IsForward()) peaks[job.stage] = std::max(peaks[job.stage], ++live[job.stage]);
      if (job.ComputesWeightGrad()) --live[job.stage];
    }
  }
  return peaks;
}

absl::Status CheckScheduleSize(int stages, int micro_batches) {
  if (stages < 1 || stages > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a pipeline has 1 to %d stages, not %d", kMaxRanks, stages));
  }
  if (micro_batches < 1 || int64_t{stages} * micro_batches > kMaxStageMicroBatches) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d stages take 1 to %d micro-batches (stages x micro-batches is at most %d), not %d",
                        stages, kMaxStageMicroBatches / stages, kMaxStageMicroBatches, micro_batches));
  }
  return absl::OkStatus();
}

absl::Status CheckCoverage(const Schedule& schedule) {
  if (absl::Status size = CheckScheduleSize(schedule.stages(), schedule.micro_batches); !size.ok())
    return size;
  std::vector progress(schedule.stages(), std::vector(schedule.micro_batches, Progress::kNothing));
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const Job& job : schedule.jobs[rank]) {
      const auto refuse = [&](const std::string& why) {
        return absl::InvalidArgumentError(absl::StrFormat("job %s on rank %d %s", ToString(job), rank, why));
      };
      if (job.stage < 0 || job.stage >= schedule.stages() || job.micro_batch < 0 ||
          job.micro_batch >= schedule.micro_batches) {
        return refuse(absl::StrFormat("is outside %d stages and %d micro-batches", schedule.stages(),
                                      schedule.micro_batches));
      }
      if (schedule.stage_rank[job.stage] != rank) {
        return refuse(absl::StrFormat("belongs to rank %d", schedule.stage_rank[job.stage]));
      }
      Progress& so_far = progress[job.stage][job.micro_batch];
      if (so_far > ProgressNeeded(job)) return refuse("repeats work that is already done");
      if (so_far < ProgressNeeded(job)) {
        return refuse(so_far == Progress::kNothing ? "comes before its F" : "comes before its I");
      }
      so_far = ProgressAfter(job);
    }
  }
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    for (int micro_batch = 0; micro_batch < schedule.micro_batches; ++micro_batch) {
      const Progress so_far = progress[stage][micro_batch];
      if (so_far == (schedule.forward_only ? Progress::kForwardDone : Progress::kFinished)) continue;
      return absl::InvalidArgumentError(
          absl::StrFormat("job %s is missing", ToString({stage, NextKind(so_far), micro_batch})));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGradientOrder(const Schedule& schedule) {
  std::vector<int> input_grads(schedule.stages()), weight_grads(schedule.stages());
  for (const std::vector<Job>& jobs : schedule.jobs) {
    for (const Job& job : jobs) {
      if ((job.ComputesInputGrad() && job.micro_batch != input_grads[job.stage]++) ||
          (job.ComputesWeightGrad() && job.micro_batch != weight_grads[job.stage]++)) {
        return absl::InvalidArgumentError(
            absl::StrFormat("job %s comes before an earlier micro-batch's, and --deterministic needs "
                            "gradients added in order",
                            ToString(job)));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
