#pragma once

#include <cstdint>
#include <vector>

#include "models/parameter_table.h"
#include "runtime/run_spec.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// What any run of layers would need as a given stage, fast enough to ask about every candidate split. It
// comes from laying each layer out alone on a counting arena, and is never below the true figure.
class StageMemory {
 public:
  // Pool sizes depend on the schedule alone, so `plans` may come from any split.
  StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table, const std::vector<Plan>& plans);

  int64_t Bytes(int stage, int begin, int end) const;

 private:
  struct LayerBytes {
    int64_t parameters, saved_per_slot, scratch;
  };

  int64_t message_bytes_, tables_;
  std::vector<LayerBytes> layers_;
  std::vector<int> saved_slots_, message_slots_;  // by stage
};

}  // namespace eagerpipe
