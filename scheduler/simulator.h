#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/plan.h"
#include "scheduler/stage_cost.h"

namespace eagerpipe {

struct Costs {
  std::vector<StageCost> stages;
  double latency = 0;           // from a transfer's start to its arrival
  std::vector<double> updates;  // each rank's optimizer step; empty if it is free
  // With data parallelism: by stage, each layer's gradient reduction, from its last layer to its first.
  std::vector<std::vector<double>> grad_reduces;
};

// Which of a plan's constraints a simulation obeys. Each level includes the ones before it.
enum class Rules : uint8_t {
  kDataFlow,    // a job needs its input; a receive that is not early, the job before its consumer
  kSlots,       // a slot is written only after its last reader
  kOneAtATime,  // a rank's transfers and communicating jobs run singly, in order; a send ends only with its
                // receive
};

struct Span {
  double start = 0, end = 0;
};

struct Timeline {
  std::vector<std::vector<Span>> jobs;  // by rank, then position
  std::vector<Span> transfers;
  double makespan = 0;  // from the first job's start to the last job's end
  double step = 0;      // with the gradient reductions and the optimizer
  double bubble = 0;    // 1 - busy time / (ranks x makespan)
};

// The time from one gradient-norm all-reduce to the next, given when each rank is busy. A rank's update is
// hidden for as long as its first job would have waited anyway.
double StepTime(const std::vector<Span>& busy, const Costs& costs);

// Starts everything as early as the rules allow. If the step cannot finish, the error prints the cycle.
absl::StatusOr<Timeline> Simulate(const Plan& plan, const Costs& costs, Rules rules);

// Proves that the plan finishes under the harshest rules, whatever its jobs cost.
absl::Status CheckFinishes(const Plan& plan);

}  // namespace eagerpipe
