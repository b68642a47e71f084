#pragma once

#include <string>
#include <vector>

#include "models/params/parameters.h"
#include "runtime/engine/grid.h"
#include "runtime/engine/optimizer.h"

namespace eagerpipe {

// This rank's region of a part of the training state. It is FP32 in a run that trains, and its name is the
// same under every layout.
struct StateTensor {
  enum class Kind : uint8_t { kMaster, kOptimizer, kScales };

  std::string name;
  Kind kind;
  Region whole, region;
  bool is_vector;       // a column here, and a row in a file
  Tensor tensor;        // of the region's shape
  bool is_duplicate;    // another rank has the same region, and is the one to save it
  bool has_token_rows;  // see `ParameterSpec`
};

// FP8 scales fit only the shards and the data that they were found on, so their names end in this.
std::string ScalesSuffix(const Grid& grid);

// Frozen weights are no part of it. Scales exist only in FP8.
std::vector<StateTensor> StateOf(const Parameters& parameters, const OptimizerState& optimizer,
                                 const Grid& grid, int rank);

}  // namespace eagerpipe
