#include "models/params/sharding.h"

#include <algorithm>
#include <string>

namespace eagerpipe {

Region WholeOf(const ParameterSpec& spec) {
  return spec.is_vector ? Region{0, spec.cols, 0, 1} : Region{0, spec.rows, 0, spec.cols};
}

Region Overlap(const Region& a, const Region& b) {
  const int64_t row = std::max(a.first_row, b.first_row), col = std::max(a.first_col, b.first_col);
  return {row, std::max<int64_t>(0, std::min(a.first_row + a.rows, b.first_row + b.rows) - row), col,
          std::max<int64_t>(0, std::min(a.first_col + a.cols, b.first_col + b.cols) - col)};
}

TpShard TpShardOf(const ParameterSpec& spec, Share tp) {
  Region whole = WholeOf(spec);
  if (spec.shard_dim == ShardDim::kColumns) {
    whole.cols /= tp.count;
    whole.first_col = tp.index * whole.cols;
  }
  if (spec.shard_dim != ShardDim::kRows || tp.count == 1)
    return {{whole}, RoundUp(whole.rows, spec.row_multiple), whole.cols};
  TpShard shard{.rows = RoundUp(CeilDiv(whole.rows, tp.count), spec.row_multiple), .cols = whole.cols};
  int64_t start = 0;
  for (const int64_t rows : spec.sections) {  // only a vocabulary may not divide evenly
    const int64_t first = rows * tp.index / tp.count, end = rows * (tp.index + 1) / tp.count;
    shard.regions.push_back({start + first, end - first, 0, whole.cols});
    start += rows;
  }
  return shard;
}

}  // namespace eagerpipe
