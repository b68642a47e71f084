#pragma once

#include <map>
#include <vector>

#include "runtime/profile/profiled_run.h"

namespace eagerpipe {

// Bytes that hold live data from `time` on.
struct LiveBytes {
  double time = 0;
  int64_t activations = 0, messages = 0;
};

// A rank's arena never changes size, but its slots fill and empty. This follows them through measured steps.
class LiveMemory {
 public:
  // `run` outlives this.
  explicit LiveMemory(const ProfiledRun& run);

  // From the step's start, with an entry for each change.
  std::vector<LiveBytes> Over(const RankStep& step, int rank) const;

 private:
  const ProfiledRun& run_;
  std::map<std::pair<int, Pool>, double> saved_slot_bytes_;  // by stage and pool
};

}  // namespace eagerpipe
