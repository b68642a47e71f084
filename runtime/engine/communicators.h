#pragma once

#include <array>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "comm/links.h"
#include "runtime/engine/activity.h"
#include "runtime/engine/execution_plan.h"
#include "runtime/engine/run_spec.h"

namespace eagerpipe {

// A rank's links and groups. They are connected before its arena is sized, because NCCL takes device memory
// for each connection, and how much depends on the wiring. All calls are collective, and a connection that
// fails ends the process.
class Communicators {
 public:
  // Connects the tensor-parallel and data-parallel groups. `peers` and `device` outlive this.
  Communicators(const RunSpec& spec, Transport transport, Peers& peers, Device& device);

  // Refuses ranks whose models or plans differ, and then connects the links that `execution` adds. True if
  // there were any on any rank.
  absl::StatusOr<bool> Connect(const RunSpec& spec, const ExecutionPlan& execution);

  Links& links() { return links_; }
  const Transport& transport() const { return transport_; }

  // Null where the grid is one rank wide.
  Collectives* group(GroupKind kind) const { return groups_[static_cast<int>(kind)].get(); }
  std::string NameOf(GroupKind kind) const;

  // For each byte of its whole, which has 16 MiB.
  Seconds TimeAllGather(GroupKind kind);

 private:
  CollectiveEnd EndOf(GroupKind kind) const;
  void ConnectGroup(GroupKind kind, const Transport& transport, int64_t largest_bytes);
  Seconds Prove(GroupKind kind, int64_t bytes);

  Grid grid_;
  Transport transport_;
  Peers& peers_;
  Device& device_;
  std::array<std::unique_ptr<Collectives>, 2> groups_;  // by kind
  Links links_;
};

// The streams that the busiest rank of `execution` uses over NCCL, which has two of its own for each
// communicator.
int StreamsOverNccl(const RunSpec& spec, const ExecutionPlan& execution);

}  // namespace eagerpipe
