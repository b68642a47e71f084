#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "models/params/parameters.h"
#include "runtime/engine/optimizer.h"
#include "runtime/engine/pipeline.h"
#include "runtime/engine/run_spec.h"

namespace eagerpipe {

// What every rank has, whatever its layers.
struct RankTables {
  Tensor workspace;
  std::vector<Tensor> ropes;  // by layer spec; absent without RoPE, and shared where that is alike
  // An F64 column that the hosts sum after a step: each gradient's sum of squares, the loss's sum, and the
  // experts' loads. The others are its parts.
  Tensor statistics, loss_sum;
  std::vector<Tensor> expert_loads;  // by layer; absent without experts
};

RankTables AllocateRankTables(const RunSpec& spec, const std::vector<ParameterSpec>& table, Arena& arena);

ModelContext ContextOf(const RunSpec& spec, const Parameters& parameters, Share tp);

// Everything that a rank keeps on its device, laid out in one arena. On a counting arena it gives the sizes
// alone. Pipelines of different plans share their memory, so only one runs at a time.
class RankState {
 public:
  // `spec`, `table` and `plans` outlive this. The plans place stages alike.
  RankState(const RunSpec& spec, const std::vector<ParameterSpec>& table, const Staging& staging,
            const std::vector<Plan>& plans, const GridPlace& place, Arena arena);
  RankState(const RankState&) = delete;
  RankState& operator=(const RankState&) = delete;

  Parameters& parameters() { return parameters_; }
  const OptimizerState& optimizer_state() const { return optimizer_state_; }
  Pipeline& pipeline(int plan) { return *pipelines_[plan]; }
  const MemoryUse& memory(int plan) const { return memory_[plan]; }
  const RankTables& tables() const { return tables_; }

 private:
  Parameters parameters_;
  OptimizerState optimizer_state_;
  RankTables tables_;
  std::vector<std::unique_ptr<Pipeline>> pipelines_;
  std::vector<MemoryUse> memory_;
};

}  // namespace eagerpipe
