#pragma once

#include <vector>

#include "kernels/device/tensor.h"
#include "models/params/parameter_spec.h"

namespace eagerpipe {

// A rectangle of a parameter. A vector counts as one column here.
struct Region {
  int64_t first_row = 0, rows = 0, first_col = 0, cols = 0;

  int64_t size() const { return rows * cols; }
  // Where an element inside it stands, counted row by row.
  int64_t IndexOf(int64_t row, int64_t col) const { return (row - first_row) * cols + col - first_col; }
  bool operator==(const Region&) const = default;
};

Region WholeOf(const ParameterSpec& spec);

// Of size 0 if they do not meet.
Region Overlap(const Region& a, const Region& b);

// What a tensor-parallel rank holds of a parameter: these regions, one under the other, and then zeros.
struct TpShard {
  std::vector<Region> regions;
  int64_t rows = 0, cols = 0;  // with the zeros; the same on all ranks
};
TpShard TpShardOf(const ParameterSpec& spec, Share tp);

}  // namespace eagerpipe
