#pragma once

#include "comm/group.h"
#include "kernels/device/tensor.h"

namespace eagerpipe {

inline constexpr int kMaxGridRanks = 1 << 16;

// A rank's data-, tensor- and pipeline-parallel rank.
struct GridPlace {
  Share dp, tp;
  int pp_rank = 0;
};

// The ranks of a run. Tensor-parallel ranks are neighbours, then come data-parallel ones, and a pipeline's
// lie furthest apart: the more that a group communicates, the likelier it stays inside a host.
struct Grid {
  int dp_size = 1, pp_size = 1, tp_size = 1;

  int size() const { return dp_size * pp_size * tp_size; }

  GridPlace PlaceOf(int rank) const {
    return {{rank / tp_size % dp_size, dp_size}, {rank % tp_size, tp_size}, rank / (tp_size * dp_size)};
  }

  // The ranks that differ from `rank` along one axis alone, and those that hold the same stages.
  Members TpGroupOf(int rank) const { return Along(rank, 1, tp_size); }
  Members DpGroupOf(int rank) const { return Along(rank, tp_size, dp_size); }
  Members PipelineOf(int rank) const { return Along(rank, tp_size * dp_size, pp_size); }
  Members StageGroupOf(int rank) const { return Along(rank, 1, tp_size * dp_size); }

 private:
  static Members Along(int rank, int stride, int count) {
    return {rank - rank / stride % count * stride, stride, count};
  }
};

}  // namespace eagerpipe
