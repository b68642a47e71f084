#pragma once

#include <string>
#include <vector>

#include "models/parameters.h"
#include "runtime/grid.h"

namespace eagerpipe {

// This rank's block of a part of the training state. It is FP32, and its name is the same under every layout.
struct StateTensor {
  enum class Kind : uint8_t { kMaster, kMomentum, kVariance, kScales };

  std::string name;
  Kind kind;
  Block whole, block;
  bool is_vector;       // a column here, and a row in a file
  Tensor tensor;        // of the block's shape
  bool is_duplicate;    // another rank has the same block, and is the one to save it
  bool has_token_rows;  // see `ParameterSpec`
};

// FP8 scales fit only the slices and the data that they were found on, so their names end in this.
std::string ScalesSuffix(const Grid& grid);

// Scales exist only in FP8.
std::vector<StateTensor> StateOf(const Parameters& parameters, const Grid& grid, int rank);

}  // namespace eagerpipe
