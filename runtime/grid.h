#pragma once

#include "comm/group.h"
#include "kernels/device/tensor.h"

namespace eagerpipe {

inline constexpr int kMaxGridRanks = 1 << 16;

// Where a rank stands in a grid.
struct GridPlace {
  Share replica, tensor;
  int pipeline = 0;
};

// The ranks of a run. Tensor ranks are neighbours, then come replicas, and a pipeline's ranks lie furthest
// apart: the more that a group communicates, the likelier it stays inside a host.
struct Grid {
  int replicas = 1, pipeline = 1, tensor = 1;

  int size() const { return replicas * pipeline * tensor; }
  GridPlace PlaceOf(int rank) const {
    return {{rank / tensor % replicas, replicas}, {rank % tensor, tensor}, rank / (tensor * replicas)};
  }

  // The ranks that differ from `rank` along one axis alone, and those that hold the same stages.
  Members TensorGroupOf(int rank) const { return Along(rank, 1, tensor); }
  Members ReplicasOf(int rank) const { return Along(rank, tensor, replicas); }
  Members PipelineOf(int rank) const { return Along(rank, tensor * replicas, pipeline); }
  Members StageGroupOf(int rank) const { return Along(rank, 1, tensor * replicas); }

 private:
  static Members Along(int rank, int stride, int count) {
    return {rank - rank / stride % count * stride, stride, count};
  }
};

}  // namespace eagerpipe
