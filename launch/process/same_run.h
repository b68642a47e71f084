#pragma once

#include "absl/status/status.h"
#include "comm/peers.h"
#include "launch/flags/settings.h"

// Refuses ranks that would not take part in one and the same run. All calls are collective.
namespace eagerpipe {

absl::Status CheckSameBuild(Peers& peers);
absl::Status CheckSameSettings(Command command, const Settings& settings, Peers& peers);

// The model's config and weights, and schedule files, of which each host may have a copy. Weights are read in
// full, unless all ranks see the very same files. The data is compared when it is opened.
absl::Status CheckSameFiles(Command command, const Settings& settings, Peers& peers);

}  // namespace eagerpipe
