#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "models/params/parameter_spec.h"
#include "runtime/engine/run_spec.h"
#include "scheduler/plan.h"

namespace eagerpipe {

struct StageSlots {
  KeptSlots kept;
  int messages = 0;
};

// The most that `live` micro-batches or slices can need, if they are in turn.
KeptSlots SlotsForLive(const RunSpec& spec, int live);

// The most that any of `plans` gives each stage. It depends on the schedules alone, not on the split.
std::vector<StageSlots> SlotsOf(const std::vector<Plan>& plans);

// For `StageMemory`, the most of any of `schedules`.
int WeightGroupOf(std::span<const Schedule> schedules);

// What any run of layers would need as a stage, fast enough to ask about every candidate split. It comes from
// laying each layer out alone on a counting arena, and is never below the true figure.
class StageMemory {
 public:
  // `weight_group` is as in `Schedule`, or 0 if every W follows its I at once.
  StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table, int weight_group);

  int64_t Bytes(int begin, int end, Recompute recompute, const StageSlots& slots) const;

 private:
  struct ModeBytes {
    int64_t saved, keys, key_grads;  // for each slot
    int64_t scratch;
  };
  struct LayerBytes {
    int64_t parameters;
    bool runs_backward;
    std::array<ModeBytes, kRecomputes.size()> modes;
  };

  int64_t message_bytes_, tables_;
  std::vector<LayerBytes> layers_;
};

}  // namespace eagerpipe
