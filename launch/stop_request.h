#pragma once

#include <optional>
#include <string>

#include "comm/peers.h"
#include "runtime/profile/stopwatch.h"

namespace eagerpipe {

// Reasons from outside to end a run early. From its construction on, SIGTERM, SIGUSR1 and the first SIGINT
// are noted and do not end the process.
class StopRequest {
 public:
  explicit StopRequest(std::optional<double> time_limit_minutes);

  // Collective: the same reason on all ranks, if any rank has one.
  std::optional<std::string> Poll(Peers& peers, const std::string& when) const;

 private:
  std::optional<double> time_limit_minutes_;
  Stopwatch running_;
};

}  // namespace eagerpipe
