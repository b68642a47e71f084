#pragma once

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "launch/flags/settings.h"

namespace eagerpipe {

// glog can be started only once in a process, so a library leaves that to its program.
enum class Glog : uint8_t { kOurs, kTheCallers };

// Collective. Passes on any rank's bad flags, starts logging, prints the notice, and refuses ranks that
// differ.
absl::Status StartUp(Command command, const absl::StatusOr<Settings>& settings, Peers& peers,
                     Glog glog = Glog::kOurs);

}  // namespace eagerpipe
