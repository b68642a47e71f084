#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "models/parameters.h"
#include "runtime/pipeline.h"
#include "runtime/run_spec.h"

namespace eagerpipe {

// A rank's arena under one plan, in bytes.
struct MemoryUse {
  int64_t weights = 0;    // working weights and their gradients
  int64_t optimizer = 0;  // master weights and Adam's moments
  int64_t activations = 0, messages = 0;
  int64_t scratch = 0;  // temporaries, the libraries' workspace and small tables

  int64_t total() const { return weights + optimizer + activations + messages + scratch; }
};

// What every rank has, whatever its layers.
struct RankTables {
  Tensor workspace, rope;
  Tensor statistics;  // F64 [parameters + 1, 1]: each gradient's sum of squares, then the loss sum

  Tensor loss_sum() const { return statistics.Rows(statistics.rows - 1, 1); }
};

RankTables AllocateRankTables(const RunSpec& spec, const std::vector<ParameterSpec>& table, Arena& arena);

ModelContext ContextOf(const RunSpec& spec, const Parameters& parameters, Share tensor);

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
  Pipeline& pipeline(int plan) { return *pipelines_[plan]; }
  const MemoryUse& memory(int plan) const { return memory_[plan]; }
  const RankTables& tables() const { return tables_; }

 private:
  Parameters parameters_;
  RankTables tables_;
  std::vector<std::unique_ptr<Pipeline>> pipelines_;
  std::vector<MemoryUse> memory_;
};

}  // namespace eagerpipe
