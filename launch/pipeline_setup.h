#pragma once

#include "absl/status/statusor.h"
#include "comm/link.h"
#include "launch/settings.h"
#include "runtime/cluster.h"
#include "runtime/layout.h"

// From flags and the cluster to a run's links and layout. Both calls are collective, and agree on their
// status.
namespace eagerpipe {

absl::StatusOr<Transport> ChooseTransport(const Settings& settings, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers);

// Refuses a run that does not fit.
absl::StatusOr<Layout> ChooseLayout(const Settings& settings, const RunSpec& spec, const Cluster& cluster,
                                    Peers& peers);

}  // namespace eagerpipe
