#include "runtime/planner/stage_memory.h"

#include <algorithm>

#include "models/layers/stage.h"
#include "runtime/engine/rank_state.h"

namespace eagerpipe {

std::vector<StageSlots> SlotsOf(const std::vector<Plan>& plans) {
  std::vector<StageSlots> slots(plans[0].stages());
  for (const Plan& plan : plans) {
    for (int stage = 0; stage < plan.stages(); ++stage) {
      auto& [kept, messages] = slots[stage];
      int in_plan = 0;
      for (const Pool pool : kMessagePools) in_plan += plan.PoolSize(stage, pool);
      messages = std::max(messages, in_plan);
      kept = {std::max(kept.saved, plan.PoolSize(stage, Pool::kSaved)),
              std::max(kept.keys, plan.PoolSize(stage, plan.KeysPool())),
              std::max(kept.key_grads, plan.PoolSize(stage, Pool::kKeyGrads))};
    }
  }
  return slots;
}

// The oldest and the newest micro-batch may have one live slice each.
KeptSlots SlotsForLive(const RunSpec& spec, int live) {
  if (spec.slices == 1) return {live, live};
  return {live, std::min(spec.micro_batches, (live - 2) / spec.slices + 2), 1};
}

int WeightGroupOf(std::span<const Schedule> schedules) {
  int group = 0;
  for (const Schedule& schedule : schedules)
    group = std::max(group, DefersWeightGrads(schedule) ? schedule.weight_group : 0);
  return group;
}

StageMemory::StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table, int weight_group) {
  Arena message, tables;
  message.Allocate(DType::kU8, spec.message_bytes(), 1);
  message_bytes_ = message.used();
  AllocateRankTables(spec, table, tables);
  BatchWindow().Allocate(tables, spec.micro_batch(), kMostMergedWeightGrads);
  tables_ = tables.used();

  const GridPlace place = spec.grid().PlaceOf(0);
  for (int layer = 0; layer < spec.model.layers(); ++layer) {
    Arena weights;
    Parameters parameters(table, [=](int other) { return other == layer; }, place.tp, place.dp, spec.trains);
    parameters.AllocateWeights(weights, spec.dtype, spec.fp8);
    parameters.AllocateMasters(weights);
    OptimizerState().Allocate(weights, parameters);
    LayerBytes& bytes =
        layers_.emplace_back(LayerBytes{weights.used(), spec.model.TuningOf(layer).runs_backward()});
    ModelContext context = ContextOf(spec, parameters, place.tp);
    context.defers_weight_grads = weight_group > 0;
    context.weight_group = spec.deterministic ? 1 : std::max(weight_group, 1);
    for (const Recompute mode : kRecomputes) {
      Stage stage(context, layer, layer + 1, spec.trains ? mode : Recompute::kAll);
      const auto saved = [&](const KeptSlots& slots) {
        Arena arena;
        stage.AllocateSaved(arena, slots);
        return arena.used();
      };
      Arena scratch;
      stage.AllocateScratch(scratch);
      bytes.modes[static_cast<int>(mode)] = {saved({.saved = 1}), saved({.keys = 1}), saved({.key_grads = 1}),
                                             scratch.used()};
    }
  }
}

int64_t StageMemory::Bytes(int begin, int end, Recompute recompute, const StageSlots& slots) const {
  const KeptSlots& kept = slots.kept;
  int64_t bytes = tables_ + slots.messages * message_bytes_, scratch = 0;
  for (int layer = begin; layer < end; ++layer) {
    const ModeBytes& mode = layers_[layer].modes[static_cast<int>(recompute)];
    bytes += layers_[layer].parameters + kept.saved * mode.saved + kept.keys * mode.keys +
             kept.key_grads * mode.key_grads;
    if (layer > begin)
      bytes += (layers_[layer].runs_backward ? kept.saved : 1) * message_bytes_;  // its input
    scratch = std::max(scratch, mode.scratch);
  }
  return bytes + scratch;
}

}  // namespace eagerpipe
