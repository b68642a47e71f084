#include "models/sharding.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

// Empty if `ranks` fits.
std::string WhatDoesNotDivide(const ModelConfig& config, int64_t tokens, int ranks) {
  for (const auto& [what, size] : {std::pair<const char*, int64_t>("key and value heads", config.kv_heads),
                                   {"columns of the MLP", config.ffn},
                                   {"tokens of a micro-batch", tokens}}) {
    if (size % ranks != 0) return absl::StrFormat("the %d %s", size, what);
  }
  return config.vocabulary < ranks ? absl::StrFormat("a vocabulary of %d", config.vocabulary) : "";
}

}  // namespace

Block WholeOf(const ParameterSpec& spec) {
  return spec.is_vector ? Block{0, spec.cols, 0, 1} : Block{0, spec.rows, 0, spec.cols};
}

Block Overlap(const Block& a, const Block& b) {
  const int64_t row = std::max(a.first_row, b.first_row), col = std::max(a.first_col, b.first_col);
  return {row, std::max<int64_t>(0, std::min(a.first_row + a.rows, b.first_row + b.rows) - row), col,
          std::max<int64_t>(0, std::min(a.first_col + a.cols, b.first_col + b.cols) - col)};
}

Slice SliceOf(const ParameterSpec& spec, Share tensor) {
  Block whole = WholeOf(spec);
  if (spec.cut == Cut::kColumns) {
    whole.cols /= tensor.count;
    whole.first_col = tensor.index * whole.cols;
  }
  if (spec.cut != Cut::kRows || tensor.count == 1)
    return {{whole}, RoundUp(whole.rows, spec.row_multiple), whole.cols};
  Slice slice{.rows = RoundUp(CeilDiv(whole.rows, tensor.count), spec.row_multiple), .cols = whole.cols};
  int64_t start = 0;
  for (const int64_t rows : spec.sections) {  // only a vocabulary may not divide evenly
    const int64_t first = rows * tensor.index / tensor.count, end = rows * (tensor.index + 1) / tensor.count;
    slice.blocks.push_back({start + first, end - first, 0, whole.cols});
    start += rows;
  }
  return slice;
}

absl::Status CheckTensorRanks(const ModelConfig& config, int64_t tokens, int ranks) {
  const std::string obstacle = WhatDoesNotDivide(config, tokens, ranks);
  if (obstacle.empty()) return absl::OkStatus();
  std::vector<int> fitting;
  for (int size = 1; size <= config.kv_heads; ++size) {
    if (WhatDoesNotDivide(config, tokens, size).empty()) fitting.push_back(size);
  }
  return Invalid("--tensor-parallel-size %d does not divide %s; the sizes that fit are %s", ranks, obstacle,
                 absl::StrJoin(fitting, ", "));
}

}  // namespace eagerpipe
