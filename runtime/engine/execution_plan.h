#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "models/layers/layer.h"
#include "models/params/parameter_spec.h"
#include "scheduler/partitioner.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// Where a model is cut into stages, and which pipeline-parallel rank runs each.
struct Staging {
  std::vector<int> stage_rank;
  Cuts cuts;
  std::vector<Recompute> recompute;  // by stage

  int stages() const { return static_cast<int>(stage_rank.size()); }
};

// A rank's arena under one plan, in bytes.
struct MemoryUse {
  int64_t weights = 0;    // working weights and their gradients
  int64_t optimizer = 0;  // master weights and Adam's moments
  int64_t activations = 0, messages = 0;
  int64_t scratch = 0;  // temporaries, the libraries' workspace and small tables

  int64_t total() const { return weights + optimizer + activations + messages + scratch; }
};

// Memory that some ranks draw on together: a GPU, a host, or one rank's --memory-limit-gib.
struct MemoryBudget {
  std::string name;
  std::vector<int> ranks;
  int64_t bytes = 0;
};

// All that a trainer needs to know of the planner's decisions. It is the same on every rank.
struct ExecutionPlan {
  std::vector<ParameterSpec> table;
  Staging staging;
  std::vector<Schedule> schedules;             // like `plans`
  std::vector<Plan> plans;                     // one for each of `RunSpec::Schedules`, then evaluation's
  std::vector<std::vector<MemoryUse>> memory;  // by pipeline-parallel rank, then plan

  int64_t ArenaBytes(int rank) const { return std::ranges::max(memory[rank], {}, &MemoryUse::total).total(); }

  int64_t FullestArenaBytes() const {
    int64_t bytes = 0;
    for (int rank = 0; rank < std::ssize(memory); ++rank) bytes = std::max(bytes, ArenaBytes(rank));
    return bytes;
  }
};

}  // namespace eagerpipe
