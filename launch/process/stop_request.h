#pragma once

#include <optional>
#include <string>

#include "runtime/base/stopwatch.h"

namespace eagerpipe {

// Reasons from outside to end a run early. From its construction on, SIGTERM, SIGUSR1, SIGHUP and the first
// SIGINT are noted and do not end the process. Nor does output that has lost its reader.
class StopRequest {
 public:
  explicit StopRequest(std::optional<double> time_limit_minutes);
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;
  ~StopRequest();

  // For a process that outlives its runs. If none is left, puts back the handlers from before the first. A
  // signal that was noted also stops the next run, unless it was `obeyed`.
  static void ReturnSignals(bool obeyed);

  // Empty if this rank has none.
  std::string Reason(int rank) const;

 private:
  std::optional<double> time_limit_minutes_;
  Stopwatch running_;
};

}  // namespace eagerpipe
