#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/engine/trainer.h"
#include "runtime/monitor/selection.h"

namespace eagerpipe::monitor {

// A number that describes a whole matrix: its spectral norm, or the similarity of a router's experts.
struct WeightFeature {
  Feature feature;
  const Parameter* parameter = nullptr;
  Members holders;
  Tensor part;       // this rank's share of the matrix; it has no rows if another rank speaks for all of it
  double value = 0;  // on one tensor-parallel rank; 0 on the others
};

// Measures the working weights between steps. Data-parallel ranks all have those, and share out the matrices.
// Tensor-parallel ranks multiply by their shards, and add the products up on the host.
class WeightFeatures {
 public:
  // The references outlive this. It runs its kernel once, so nothing may be in flight.
  static absl::StatusOr<WeightFeatures> Create(const Catalogue& catalogue, const Grid& grid,
                                               const Staging& staging, Trainer& trainer, Device& device,
                                               Peers& peers);

  // Collective. It waits for the device, unless `selection` has no such feature.
  std::vector<WeightFeature> Measure(const Selection& selection, const std::string& when);

 private:
  WeightFeatures(const Catalogue& catalogue, const Grid& grid, Trainer& trainer, Peers& peers);

  void AddFeaturesOf(const Parameter& parameter, const Staging& staging);
  int64_t FloatsFor(const WeightFeature& matrix) const;
  void MeasureSpectralNorms(std::span<WeightFeature> matrices, const std::string& when);

  const Catalogue* catalogue_;
  Grid grid_;
  GridPlace place_;
  Trainer* trainer_;
  Peers* peers_;
  std::vector<WeightFeature> held_;  // without values; the same on all ranks of a stage, but for the parts
  Memory device_memory_, host_memory_;
  Tensor device_, host_;  // FP32 columns, for the vectors of a batch of matrices
};

}  // namespace eagerpipe::monitor
