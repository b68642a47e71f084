#include "runtime/planner/stage_memory.h"

#include <algorithm>
#include <numeric>

#include "models/layers/stage.h"
#include "runtime/engine/rank_state.h"

namespace eagerpipe {

std::vector<StageSlots> SlotsOf(const std::vector<Plan>& plans) {
  std::vector<StageSlots> slots(plans[0].stages());
  for (const Plan& plan : plans) {
    for (int stage = 0; stage < plan.stages(); ++stage) {
      const int saved = plan.PoolSize(stage, Pool::kSaved);
      const int all = std::accumulate(plan.pool_sizes[stage].begin(), plan.pool_sizes[stage].end(), 0);
      slots[stage] = {std::max(slots[stage].saved, saved), std::max(slots[stage].messages, all - saved)};
    }
  }
  return slots;
}

StageMemory::StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table,
                         bool defers_weight_grads) {
  Arena message, tables;
  message.Allocate(DType::kU8, spec.message_bytes(), 1);
  message_bytes_ = message.used();
  AllocateRankTables(spec, table, tables);
  BatchWindow().Allocate(tables, spec.tokens(), kMostMergedWeightGrads);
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
    context.defers_weight_grads = defers_weight_grads;
    context.weight_group = defers_weight_grads && !spec.deterministic ? kMostMergedWeightGrads : 1;
    for (const int recompute : {0, 1}) {
      Arena saved, scratch;
      Stage stage(context, layer, layer + 1, recompute != 0 || !spec.trains);
      stage.AllocateSaved(saved, 1);
      stage.AllocateScratch(scratch);
      bytes.saved_per_slot[recompute] = saved.used();
      bytes.scratch[recompute] = scratch.used();
    }
  }
}

int64_t StageMemory::Bytes(int begin, int end, bool recompute, const StageSlots& slots) const {
  const int mode = recompute ? 1 : 0;
  int64_t bytes = tables_ + slots.messages * message_bytes_, scratch = 0;
  for (int layer = begin; layer < end; ++layer) {
    bytes += layers_[layer].parameters + slots.saved * layers_[layer].saved_per_slot[mode];
    if (layer > begin)
      bytes += (layers_[layer].runs_backward ? slots.saved : 1) * message_bytes_;  // its input
    scratch = std::max(scratch, layers_[layer].scratch[mode]);
  }
  return bytes + scratch;
}

}  // namespace eagerpipe
