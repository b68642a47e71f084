#pragma once

#include <string>
#include <vector>

#include "comm/collectives.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

enum class GroupKind : uint8_t { kTensorParallel, kDataParallel };

// A collective that ran on the compute stream. Its span includes the wait for the other members.
struct TimedCollective {
  GroupKind group = GroupKind::kTensorParallel;
  CollectiveKind kind = CollectiveKind::kAllGather;
  int64_t bytes = 0;  // of the whole tensor, not one rank's shard
  int job = kNone;    // the position of the job that it is part of; kNone after the last
  Span span;
};

// When a rank's streams were busy in one step, in milliseconds from its start.
struct Activity {
  std::vector<Span> jobs;       // by position, with their collectives
  std::vector<Span> transfers;  // like `RankPlan::transfers`
  std::vector<TimedCollective> collectives;
  Span norm, update;  // the update includes the all-gather of the new weights
  double step_ms = 0;
  double begin = 0;       // the executor's start, before which no buffer could receive
  double host_start = 0;  // the step's start as `HostMilliseconds`

  // The host's cost of reading the events: how long it read while the update ran, and when it began to read
  // the rest.
  double early_reading_ms = 0, late_reading_from = 0;
};

// For timelines, as in "activation 0F2", "tied weight" or "reduce 1B7.2".
std::string ShortName(const Plan& plan, const Transfer& transfer);

}  // namespace eagerpipe
