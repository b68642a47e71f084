#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "models/params/parameter_spec.h"
#include "runtime/engine/run_spec.h"
#include "scheduler/plan.h"

namespace eagerpipe {

struct StageSlots {
  int saved = 0, messages = 0;
};

// The most that any of `plans` gives each stage. It depends on the schedules alone, not on the split.
std::vector<StageSlots> SlotsOf(const std::vector<Plan>& plans);

// What any run of layers would need as a stage, fast enough to ask about every candidate split. It comes from
// laying each layer out alone on a counting arena, and is never below the true figure.
class StageMemory {
 public:
  StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table, bool defers_weight_grads = true);

  int64_t Bytes(int begin, int end, bool recompute, const StageSlots& slots) const;

 private:
  struct LayerBytes {
    int64_t parameters;
    bool runs_backward;
    std::array<int64_t, 2> saved_per_slot, scratch;  // without and with recompute
  };

  int64_t message_bytes_, tables_;
  std::vector<LayerBytes> layers_;
};

}  // namespace eagerpipe
