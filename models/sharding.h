#pragma once

#include <vector>

#include "absl/status/status.h"
#include "kernels/device/tensor.h"
#include "models/parameter_table.h"

namespace eagerpipe {

// A rectangle of a parameter. A vector counts as one column here.
struct Block {
  int64_t first_row = 0, rows = 0, first_col = 0, cols = 0;

  int64_t size() const { return rows * cols; }
  // Where an element inside it stands, counted row by row.
  int64_t IndexOf(int64_t row, int64_t col) const { return (row - first_row) * cols + col - first_col; }
  bool operator==(const Block&) const = default;
};

Block WholeOf(const ParameterSpec& spec);

// Of size 0 if they do not meet.
Block Overlap(const Block& a, const Block& b);

// What a tensor rank holds of a parameter: these blocks, one under the other, and then zeros.
struct Slice {
  std::vector<Block> blocks;
  int64_t rows = 0, cols = 0;  // with the zeros; the same on all ranks
};
Slice SliceOf(const ParameterSpec& spec, Share tensor);

// Refuses a number of tensor ranks that does not divide the model and a micro-batch's tokens, and lists those
// that do.
absl::Status CheckTensorRanks(const ModelConfig& config, int64_t tokens, int ranks);

}  // namespace eagerpipe
