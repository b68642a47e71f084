#pragma once

#include <algorithm>
#include <string>

#include "runtime/engine/execution_plan.h"
#include "runtime/monitor/catalogue.h"
#include "runtime/monitor/reading.h"

namespace eagerpipe::monitor {

// Says what a key stands for in one run. What it refers to outlives it.
struct Labels {
  const Catalogue& catalogue;
  const Staging& staging;
  Grid grid;

  const Subject& SubjectOf(const Key& key) const { return catalogue.subjects()[key.subject]; }
  const std::string& LayerOf(const Key& key) const { return catalogue.LayerName(SubjectOf(key).layer); }
  int DpRankOf(const Key& key) const { return grid.PlaceOf(key.rank).dp.index; }

  // The index of the key's stage among its rank's stages.
  int VirtualStageOf(const Key& key) const {
    const auto first = staging.stage_rank.begin();
    return static_cast<int>(std::count(first, first + key.stage, staging.stage_rank[key.stage]));
  }
};

}  // namespace eagerpipe::monitor
