#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace eagerpipe {

inline constexpr int kMaxRanks = 1024, kMaxSlices = 1024;
inline constexpr int kMaxStageMicroBatches = 1 << 20;  // stages x micro-batches x slices
inline constexpr int kMostMergedWeightGrads = 4;       // that the planner tries

// The values are the letters of the text form.
enum class JobKind : char { kForward = 'F', kBackward = 'B', kInputGrad = 'I', kWeightGrad = 'W' };

// One micro-batch's pass through one stage, or that of one of its `slices` equal parts along the sequence.
// B is I followed by W.
struct Job {
  int stage = 0;
  JobKind kind = JobKind::kForward;
  int micro_batch = 0;
  int slice = 0, slices = 1;

  // A stage's jobs of one kind take turns: by micro-batch, and within it forwards from the first slice and
  // backwards from the last.
  static Job AtTurn(int stage, JobKind kind, int turn, int slices) {
    const int step = turn % slices;
    return {stage, kind, turn / slices, kind == JobKind::kForward ? step : slices - 1 - step, slices};
  }
  int turn() const { return micro_batch * slices + (IsForward() ? slice : slices - 1 - slice); }
  // Numbers a step's slices. Its F, I and W share it.
  int unit() const { return micro_batch * slices + slice; }

  bool IsForward() const { return kind == JobKind::kForward; }
  bool ComputesInputGrad() const { return kind == JobKind::kBackward || kind == JobKind::kInputGrad; }
  bool ComputesWeightGrad() const { return kind == JobKind::kBackward || kind == JobKind::kWeightGrad; }
  bool operator==(const Job&) const = default;
};

// PyTorch's text form: "2F0" is stage 2's forward of micro-batch 0. "2F0.3" is that of its slice 3.
std::string ToString(const Job& job);

// Which rank holds each stage, and the order in which each rank runs its jobs.
struct Schedule {
  int micro_batches = 0;
  std::vector<int> stage_rank;
  std::vector<std::vector<Job>> jobs;  // by rank
  bool forward_only = false;           // for evaluation
  int weight_group = 1;  // W jobs in a row, within such a group of micro-batches, may merge their matmuls
  bool tuned = false;    // made for the costs that it is lowered with
  int slices = 1;        // of each micro-batch

  int units() const { return micro_batches * slices; }
  int stages() const { return static_cast<int>(stage_rank.size()); }
  int ranks() const { return static_cast<int>(jobs.size()); }
};

// What a schedule is built for. One that has a fixed number of stages per rank ignores that member, and
// one that cannot order slices ignores those.
struct ScheduleSize {
  int ranks = 1, micro_batches = 1;
  int stages_per_rank = 2;
  int slices = 1;
};

// The forward jobs alone, in their order.
Schedule ForwardsOf(const Schedule& schedule);

// Whether any B is split into I and W.
bool DefersWeightGrads(const Schedule& schedule);

// The most micro-batches, or slices, between their F and their W on each stage. `schedule` has coverage.
std::vector<int> PeakLiveByStage(const Schedule& schedule);

// Refuses sizes that are not positive or pass the limits above.
absl::Status CheckScheduleSize(int stages, int micro_batches, int slices = 1);

// Checks that every stage runs, for every micro-batch, one F and then one B (or one I and then one W), all on
// the stage's rank, and slices in their order. `Lower` proves that the ranks' orders fit together.
absl::Status CheckCoverage(const Schedule& schedule);

// Refuses a stage that adds up its gradients in another order than the micro-batches'. `schedule` has
// coverage.
absl::Status CheckGradientOrder(const Schedule& schedule);

}  // namespace eagerpipe
