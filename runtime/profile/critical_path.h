#pragma once

#include <array>
#include <vector>

#include "runtime/profile/profiled_run.h"

namespace eagerpipe {

// kHost is any gap between the end of one thing and the start of what waited for it: launches, polling, and
// the ranks' collectives on the host.
enum class Cause : uint8_t { kStage, kLink, kTensorParallel, kDataParallel, kOptimizer, kData, kHost };
inline constexpr std::array kCauseNames = {"stage",     "link", "tensor_group", "replicas",
                                           "optimizer", "data", "host"};

struct PathSegment {
  Cause cause = Cause::kHost;
  int rank = 0;        // of a link, the receiver
  int detail = kNone;  // the stage, or the link's sender
  Span span;
};

// The chain of work that made rank 0's step as long as it was, in the order of time and without gaps. It goes
// back from the step's end, always to the prerequisite in the plan that finished last.
std::vector<PathSegment> CriticalPath(const ProfiledRun& run, const GridStep& step);

// By `Cause`.
std::array<double, kCauseNames.size()> TimeByCause(const std::vector<PathSegment>& path);

}  // namespace eagerpipe
