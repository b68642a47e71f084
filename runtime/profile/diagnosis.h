#pragma once

#include <string>
#include <vector>

#include "runtime/profile/flag_changes.h"

namespace eagerpipe {

// One cause of a step's length, with the rank, stage or link that has most of it.
struct Finding {
  Cause cause = Cause::kHost;
  int rank = 0, detail = kNone;  // as in `PathSegment`
  double path_ms = 0;            // of the whole cause
  std::string headline, text;
};

struct Diagnosis {
  std::vector<PathSegment> path;
  MeasuredCosts measured;
  std::vector<Finding> findings;  // the first bounds the step; the others have a twentieth of it or more
  std::vector<FlagChange> changes;
  bool tried_changes = false;  // not in a run that is too large
};

// `median_ms` is the step that the run reports, which may differ from `step`. Changes are scaled to it, so
// that their times and gains agree with that figure.
Diagnosis Diagnose(const ProfiledRun& run, const GridStep& step, const std::optional<OtherSchedules>& others,
                   std::optional<double> median_ms = std::nullopt);

// A sentence on the first of the changes, or on why there is none.
std::string Advise(const Diagnosis& diagnosis);

// For people: "0.52 ms", "12.3 ms" or "1234 ms".
std::string FormatMilliseconds(double milliseconds);

}  // namespace eagerpipe
