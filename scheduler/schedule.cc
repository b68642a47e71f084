#include "scheduler/schedule.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

// How far a (stage, unit) pair has come.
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
  std::string text = absl::StrFormat("%d%c%d", job.stage, static_cast<char>(job.kind), job.micro_batch);
  if (job.slices > 1) absl::StrAppendFormat(&text, ".%d", job.slice);
  return text;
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

absl::Status CheckScheduleSize(int stages, int micro_batches, int slices) {
  if (stages < 1 || stages > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a pipeline has 1 to %d stages, not %d", kMaxRanks, stages));
  }
  if (micro_batches < 1 || int64_t{stages} * micro_batches > kMaxStageMicroBatches) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d stages take 1 to %d micro-batches (stages x micro-batches is at most %d), not %d",
                        stages, kMaxStageMicroBatches / stages, kMaxStageMicroBatches, micro_batches));
  }
  if (slices < 1 || int64_t{stages} * micro_batches * slices > kMaxStageMicroBatches) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d stages and %d micro-batches take 1 to %d slices (their product is at most %d), not %d", stages,
        micro_batches, kMaxStageMicroBatches / stages / micro_batches, kMaxStageMicroBatches, slices));
  }
  return absl::OkStatus();
}

absl::Status CheckCoverage(const Schedule& schedule) {
  if (absl::Status size = CheckScheduleSize(schedule.stages(), schedule.micro_batches, schedule.slices);
      !size.ok())
    return size;
  std::vector progress(schedule.stages(), std::vector(schedule.units(), Progress::kNothing));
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
      Progress& so_far = progress[job.stage][job.unit()];
      if (so_far > ProgressNeeded(job)) return refuse("repeats work that is already done");
      if (so_far < ProgressNeeded(job)) {
        return refuse(so_far == Progress::kNothing ? "comes before its F" : "comes before its I");
      }
      // A slice reads the keys of those before it, and adds to their gradients.
      if (job.kind != JobKind::kWeightGrad && job.turn() % job.slices > 0) {
        const Job before = Job::AtTurn(job.stage, job.kind, job.turn() - 1, job.slices);
        if (progress[job.stage][before.unit()] <= ProgressNeeded(job))
          return refuse(absl::StrFormat(
              "comes before %s, but slices go forwards in order and backwards in reverse", ToString(before)));
      }
      so_far = ProgressAfter(job);
    }
  }
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    for (int unit = 0; unit < schedule.units(); ++unit) {
      const Progress so_far = progress[stage][unit];
      if (so_far == (schedule.forward_only ? Progress::kForwardDone : Progress::kFinished)) continue;
      const Job job{stage, NextKind(so_far), unit / schedule.slices, unit % schedule.slices, schedule.slices};
      return absl::InvalidArgumentError(absl::StrFormat("job %s is missing", ToString(job)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGradientOrder(const Schedule& schedule) {
  std::vector<int> input_grads(schedule.stages()), weight_grads(schedule.stages());
  for (const std::vector<Job>& jobs : schedule.jobs) {
    for (const Job& job : jobs) {
      if ((job.ComputesInputGrad() && job.turn() != input_grads[job.stage]++) ||
          (job.ComputesWeightGrad() && job.turn() != weight_grads[job.stage]++)) {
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
