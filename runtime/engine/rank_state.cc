#include "runtime/engine/rank_state.h"

#include <algorithm>

#include "models/layers/rope.h"
#include "runtime/engine/expert_load.h"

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
  int64_t workspace = spec.least_workspace_bytes;
  for (const AttentionProblem& problem : spec.AttentionProblems())
    workspace = std::max(workspace, WorkspaceBytes(spec.device, problem, widest_vector));
  RankTables tables{.workspace = arena.Allocate(DType::kU8, workspace, 1)};
  const std::vector<LayerSpec>& layers = spec.model.specs;
  for (const LayerSpec& layer : layers) {
    const RopeSpec* rope = RopeOf(layer);
    if (rope == nullptr) {
      tables.ropes.emplace_back();
      continue;
    }
    const auto first = std::ranges::find_if(
        layers, [&](const LayerSpec& other) { return RopeOf(other) != nullptr && *RopeOf(other) == *rope; });
    tables.ropes.push_back(&*first == &layer ? arena.Allocate(DType::kF32, spec.seq, rope->width())
                                             : tables.ropes[first - layers.begin()]);
  }
  const ExpertLoadLayout loads(spec.model);
  tables.statistics = arena.Allocate(DType::kF64, std::ssize(table) + 1 + loads.values(), 1);
  tables.loss_sum = tables.statistics.Rows(std::ssize(table), 1);
  tables.expert_loads = loads.ByLayer(tables.statistics.Rows(std::ssize(table) + 1, loads.values()));
  return tables;
}

ModelContext ContextOf(const RunSpec& spec, const Parameters& parameters, Share tp) {
  return {spec.model, parameters,           spec.micro_batch(), spec.dtype, spec.separate_documents,
          tp,         spec.aux_loss_scale()};
}

RankState::RankState(const RunSpec& spec, const std::vector<ParameterSpec>& table, const Staging& staging,
                     const std::vector<Plan>& plans, const GridPlace& place, Arena arena)
    : parameters_(
          table,
          [&](int layer) { return staging.stage_rank[StageOfLayer(staging.cuts, layer)] == place.pp_rank; },
          place.tp, place.dp, spec.trains) {
  MemoryUse shared;
  shared.weights = BytesTaken(arena, [&] { parameters_.AllocateWeights(arena, spec.dtype, spec.fp8); });
  shared.optimizer = BytesTaken(arena, [&] {
    parameters_.AllocateMasters(arena);
    optimizer_state_.Allocate(arena, parameters_);
  });
  shared.scratch = BytesTaken(arena, [&] { tables_ = AllocateRankTables(spec, table, arena); });

  ModelContext context = ContextOf(spec, parameters_, place.tp);
  context.rope_tables = tables_.ropes;
  context.expert_loads = tables_.expert_loads;
  for (const Plan& plan : plans) {
    Pipeline& pipeline =
        *pipelines_.emplace_back(std::make_unique<Pipeline>(context, staging, plan, place.pp_rank));
    MemoryUse& use = memory_.emplace_back(shared);
    Arena rest = arena;
    use.scratch += BytesTaken(rest, [&] { pipeline.AllocateScratch(rest); });
    use.activations = BytesTaken(rest, [&] { pipeline.AllocateSaved(rest); });
    use.messages = BytesTaken(rest, [&] { pipeline.AllocateMessages(rest); });
  }
}

}  // namespace eagerpipe
