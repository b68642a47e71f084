#pragma once

#include <vector>

#include "comm/collectives.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

enum class GroupKind : uint8_t { kTensor, kReplicas };

// A collective that ran on the compute stream. Its span includes the wait for the other members.
struct TimedCollective {
  GroupKind group = GroupKind::kTensor;
  CollectiveKind kind = CollectiveKind::kAllGather;
  int64_t bytes = 0;  // of the whole
  int job = kNone;    // the position of the job that it is part of; kNone after the last
  Span span;
};

// When a rank's streams were busy in one step, in milliseconds from its start.
struct Activity {
  std::vector<Span> jobs;       // by position, with their collectives
  std::vector<Span> transfers;  // like `RankPlan::transfers`
  std::vector<TimedCollective> collectives;
  Span norm, update;  // the update includes the gather of the new weights
  double step_ms = 0;
};

}  // namespace eagerpipe
