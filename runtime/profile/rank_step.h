#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/peers.h"
#include "runtime/engine/activity.h"
#include "runtime/engine/grid.h"

namespace eagerpipe {

inline double LengthOf(const Span& span) { return span.end - span.start; }

// A send, a receive or a gradient reduction. Links do not time the wire, so that is worked out from both
// ends: it starts once the sender has begun, the receiver's buffer is free and the message before has
// arrived. A reduction is on the wire once its last member has started.
struct AlignedTransfer {
  Span stream;  // this end's own events
  Span wire;
  double latency = 0;              // like `wire`, but a wait behind the message before counts
  bool waited_for_buffer = false;  // so part of the transfer may not be in `wire`
  int last_rank = kNone;           // of a reduction: the member that started last
};

// On the wire from when its last member started. Until then this rank waited.
struct AlignedCollective : TimedCollective {
  double wire_start = 0;
  int last_rank = kNone;
};

// One rank's step, in milliseconds on rank 0's steady clock.
struct RankStep {
  int64_t step = 0;
  Span whole;
  Span data;                // the host read the step's batch, mostly before the step began
  double begin = 0;         // from here its buffers could receive
  std::vector<Span> tasks;  // the compute stream's work: the jobs, then the norm and the update
  std::vector<AlignedTransfer> transfers;      // like `RankPlan::transfers`
  std::vector<AlignedCollective> collectives;  // in order; `job` is the index of the task

  int norm() const { return static_cast<int>(tasks.size()) - 2; }
  int update() const { return norm() + 1; }
  std::span<const AlignedCollective> CollectivesIn(int task) const;
};

// A step of all ranks, by rank.
using GridStep = std::vector<RankStep>;

// Collective among neighbours: puts `activity` on the common clock, and finds when its data was on the wire.
// `clock_offset` leads there from this host's clock, on which `data` is.
RankStep AlignStep(int64_t step, const Activity& activity, Span data, double clock_offset, const Plan& plan,
                   const Grid& grid, Peers& peers);

// Collective. The result is empty on all ranks but 0.
GridStep CollectStep(const RankStep& mine, Peers& peers);

// The same for the one of `steps` that was of median length on rank 0. There is at least one.
GridStep CollectMedianStep(const std::vector<RankStep>& steps, Peers& peers);

}  // namespace eagerpipe
