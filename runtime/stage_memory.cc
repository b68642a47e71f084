#include "runtime/stage_memory.h"

#include <algorithm>
#include <numeric>

#include "models/stage.h"
#include "runtime/rank_state.h"

namespace eagerpipe {

StageMemory::StageMemory(const RunSpec& spec, const std::vector<ParameterSpec>& table,
                         const std::vector<Plan>& plans)
    : saved_slots_(plans[0].stages()), message_slots_(plans[0].stages()) {
  Arena message, tables;
  message.Allocate(DType::kU8, spec.message_bytes(), 1);
  message_bytes_ = message.used();
  AllocateRankTables(spec, table, tables);
  tables_ = tables.used();

  for (int layer = 0; layer < spec.model.layers(); ++layer) {
    Arena weights, saved, scratch;
    Parameters parameters(table, [=](int other) { return other == layer; });
    parameters.AllocateWeights(weights, spec.dtype, spec.fp8);
    parameters.AllocateOptimizerState(weights);
    Stage stage({spec.model, parameters, spec.shape(), spec.dtype, spec.separate_documents}, layer, layer + 1,
                spec.recompute);
    stage.AllocateSaved(saved, 1);
    stage.AllocateScratch(scratch);
    layers_.push_back({weights.used(), saved.used(), scratch.used()});
  }
  for (const Plan& plan : plans) {
    for (int stage = 0; stage < plan.stages(); ++stage) {
      const int saved = plan.PoolSize(stage, Pool::kSaved);
      const int all = std::accumulate(plan.pool_sizes[stage].begin(), plan.pool_sizes[stage].end(), 0);
      saved_slots_[stage] = std::max(saved_slots_[stage], saved);
      message_slots_[stage] = std::max(message_slots_[stage], all - saved);
    }
  }
}

int64_t StageMemory::Bytes(int stage, int begin, int end) const {
  int64_t bytes = tables_ + message_slots_[stage] * message_bytes_, scratch = 0;
  for (int layer = begin; layer < end; ++layer) {
    const int64_t residual = layer + 1 < end ? message_bytes_ : 0;
    bytes += layers_[layer].parameters + saved_slots_[stage] * (layers_[layer].saved_per_slot + residual);
    scratch = std::max(scratch, layers_[layer].scratch);
  }
  return bytes + scratch;
}

}  // namespace eagerpipe
