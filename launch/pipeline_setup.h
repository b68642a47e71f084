#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/link.h"
#include "launch/settings.h"
#include "runtime/cluster.h"
#include "runtime/communicators.h"
#include "runtime/layout.h"

// From flags and the cluster to a run's links, kernels and layout. Calls that return a status are collective,
// and agree on it.
namespace eagerpipe {

absl::StatusOr<Transport> ChooseTransport(const Settings& settings, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers);

// What a `Trainer` is made from.
struct PipelineSetup {
  Layout layout;
  std::unique_ptr<Communicators> communicators;
  std::optional<AttentionChoice> attention;  // this rank's, on a GPU
  std::vector<std::string> attention_names;  // every rank's
  std::vector<std::string> warnings;         // the same on all ranks
};

// Proves the vendors' kernels and connects the ranks, and only then lays the run out in the memory that is
// left, which it notes in `cluster`. Refuses a run that does not fit. `spec` gets the workspace that the
// kernels need.
absl::StatusOr<PipelineSetup> SetUpPipeline(const Settings& settings, RunSpec& spec, Cluster& cluster,
                                            Peers& peers);

// On rank 0, and only those that this process has not printed before.
void PrintWarnings(const std::vector<std::string>& warnings, const Peers& peers);

}  // namespace eagerpipe
