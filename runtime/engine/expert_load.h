#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "models/layers/config.h"
#include "models/params/parameters.h"

namespace eagerpipe {

// How many of a step's tokens chose each expert of a layer, over all data-parallel ranks. Padding does not
// count.
struct LayerLoad {
  int layer = 0;
  std::vector<int64_t> counts;
  double aux_loss = 0;  // summed over the micro-batches, without its coefficient

  // The busiest expert's count over the mean; 0 without tokens.
  double Imbalance() const;
};

// Where each layer's statistics of `Ops::CountLoad` stand in one column.
class ExpertLoadLayout {
 public:
  explicit ExpertLoadLayout(const ModelConfig& model);

  int64_t values() const { return first_.back(); }
  std::vector<Tensor> ByLayer(Tensor column) const;
  // Of the layers that have experts.
  std::vector<LayerLoad> Read(std::span<const double> column) const;

 private:
  std::vector<int64_t> first_;  // by layer, and then the end
};

// Moves this rank's router biases towards an even load: bias += rate x sign(mean count - count).
class RouterBiases {
 public:
  // `parameters` outlives the result.
  static absl::StatusOr<RouterBiases> Create(Device& device, const Parameters& parameters, double rate);

  // The stream must have run it before the next call. `scratch`, on the device, holds any one bias.
  void Update(const std::vector<LayerLoad>& loads, Tensor scratch, Stream& stream, Ops& ops) const;

 private:
  float rate_ = 0;
  std::vector<const Parameter*> biases_;
  Memory memory_;
  Tensor changes_;  // FP32, in that pinned memory: a column of all biases' changes
};

}  // namespace eagerpipe
