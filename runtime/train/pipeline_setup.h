#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/link.h"
#include "runtime/engine/cluster.h"
#include "runtime/engine/communicators.h"
#include "runtime/planner/layout.h"

// From a cluster to a run's links, kernels and layout. Calls that return a status are collective, and give
// every rank the same one.
namespace eagerpipe {

struct PipelineOptions {
  std::string link = "mpi";  // or "nccl", or "copy"
  double link_delay_ms = 0;
  bool allow_slow_attention = false;
  std::optional<int64_t> memory_limit_bytes;  // of each rank's arena
};

absl::StatusOr<Transport> ChooseTransport(const PipelineOptions& options, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers);

// What the layout has to fit, by pipeline rank.
std::vector<MemoryBudget> BudgetsOfRun(const PipelineOptions& options, const RunSpec& spec,
                                       const Cluster& cluster);

// What a `Trainer` is made from.
struct PipelineSetup {
  Layout layout;
  std::unique_ptr<Communicators> communicators;
  KernelChoices kernels;  // this rank's, for each of the model's problems; none on the CPU
  std::vector<std::string> attention_names, experts_names;  // the paths that each rank takes; likewise
  std::vector<std::string> warnings;                        // the same on all ranks
};

// Tests the vendors' kernels and connects the ranks, and only then lays the run out in the memory that is
// left, which it notes in `cluster`. Refuses a run that does not fit. `spec` gets the workspace that the
// kernels need, the name of a default schedule, and the slices that `auto` chose.
absl::StatusOr<PipelineSetup> SetUpPipeline(const PipelineOptions& options, RunSpec& spec, Cluster& cluster,
                                            Peers& peers);

}  // namespace eagerpipe
