#pragma once

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "launch/settings.h"

namespace eagerpipe {

// Collective. Passes on any rank's bad flags, starts logging, and refuses ranks that differ.
absl::Status StartUp(Command command, const absl::StatusOr<Settings>& settings, Peers& peers);

}  // namespace eagerpipe
