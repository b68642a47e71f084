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
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;
  ~StopRequest();

  // For a process that outlives its runs. If none is left, puts back the handlers from before the first. A
  // signal that was noted also stops the next run, unless it was `obeyed`.
  static void ReturnSignals(bool obeyed);

  // Collective: the same reason on all ranks, if any rank has one.
  std::optional<std::string> Poll(Peers& peers, const std::string& when) const;

 private:
  std::optional<double> time_limit_minutes_;
  Stopwatch running_;
};

}  // namespace eagerpipe
