#include "runtime/rank_state.h"

#include <algorithm>

namespace eagerpipe {
namespace {

template <typename Allocate>
int64_t BytesTaken(Arena& arena, Allocate allocate) {
  const int64_t before = arena.used();
  allocate();
  return arena.used() - before;
}

}  // namespace

RankTables AllocateRankTables(const RunSpec& spec, const std::vector<ParameterSpec>& table, Arena& arena) {
  int64_t widest_vector = 0;
  for (const ParameterSpec& parameter : table)
    widest_vector = std::max(widest_vector, parameter.is_vector ? parameter.cols : 0);
  const int64_t workspace =
      std::max(WorkspaceBytes(spec.device, spec.attention(), widest_vector), spec.least_workspace_bytes);
  return {.workspace = arena.Allocate(DType::kU8, workspace, 1),
          .rope = arena.Allocate(DType::kF32, spec.seq, spec.model.head_dim),
          .statistics = arena.Allocate(DType::kF64, std::ssize(table) + 1, 1)};
}

ModelContext ContextOf(const RunSpec& spec, const Parameters& parameters, Share tensor) {
  return {spec.model, parameters, spec.shape(), spec.dtype, spec.separate_documents, tensor};
}

RankState::RankState(const RunSpec& spec, const std::vector<ParameterSpec>& table, const Staging& staging,
                     const std::vector<Plan>& plans, const GridPlace& place, Arena arena)
    : parameters_(
          table,
          [&](int layer) { return staging.stage_rank[StageOfLayer(staging.cuts, layer)] == place.pipeline; },
          place.tensor, place.replica) {
  MemoryUse shared;
  shared.weights = BytesTaken(arena, [&] { parameters_.AllocateWeights(arena, spec.dtype, spec.fp8); });
  shared.optimizer = BytesTaken(arena, [&] { parameters_.AllocateOptimizerState(arena); });
  shared.scratch = BytesTaken(arena, [&] { tables_ = AllocateRankTables(spec, table, arena); });

  ModelContext context = ContextOf(spec, parameters_, place.tensor);
  context.rope_table = tables_.rope;
  for (const Plan& plan : plans) {
    Pipeline& pipeline =
        *pipelines_.emplace_back(std::make_unique<Pipeline>(context, staging, plan, place.pipeline));
    MemoryUse& use = memory_.emplace_back(shared);
    Arena rest = arena;
    use.scratch += BytesTaken(rest, [&] { pipeline.AllocateScratch(rest); });
    use.activations = BytesTaken(rest, [&] { pipeline.AllocateSaved(rest); });
    use.messages = BytesTaken(rest, [&] { pipeline.AllocateMessages(rest); });
  }
}

}  // namespace eagerpipe
