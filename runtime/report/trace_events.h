#pragma once

#include <map>
#include <vector>

#include "runtime/profile/profiled_run.h"
#include "runtime/report/trace_file.h"

namespace eagerpipe {

// About a gigabyte of trace.
inline constexpr int64_t kMostTracedSpans = 2'000'000;

// Roughly how many spans all ranks time in one step.
int64_t SpansPerStep(const RunSpec& spec, const Plan& plan);

// Turns steps into a trace: a process for each rank, a track for each stream, and an arrow for each message.
class Tracer {
 public:
  // Timestamps count from `origin` on this host's steady clock. `out` outlives this.
  Tracer(std::ostream& out, double origin, int ranks);

  // Steps come in the order of time. If one alone is too large, its jobs are drawn without their collectives.
  void Add(const ProfiledRun& run, const std::vector<GridStep>& steps);
  void Close() { writer_.Close(); }

 private:
  TraceWriter writer_;
  double origin_;
  int64_t next_flow_ = 1;
  std::vector<std::map<int, int64_t>> track_ends_;  // by rank
};

}  // namespace eagerpipe
