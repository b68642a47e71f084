#include "runtime/checkpoint/new_rows.h"

#include <algorithm>

namespace eagerpipe {

std::vector<float> MeanRow(int64_t rows, int64_t cols,
                           const std::function<void(int64_t row, std::span<float> values)>& read) {
  std::vector<double> sums(cols);
  std::vector<float> values(cols);
  for (int64_t row = 0; row < rows; ++row) {
    read(row, values);
    std::ranges::transform(sums, values, sums.begin(), std::plus());
  }
  std::ranges::transform(sums, values.begin(),
                         [&](double sum) { return static_cast<float>(sum / static_cast<double>(rows)); });
  return values;
}

void FillNewRows(Tensor tensor, const Region& region, int64_t old_rows,
                 const std::function<std::vector<float>()>& row, HostCopier& copier) {
  const int64_t kept = std::clamp<int64_t>(old_rows - region.first_row, 0, region.rows);
  if (kept == region.rows) return;
  const std::vector<float> repeated = row();
  copier.Upload(tensor.Rows(kept, region.rows - kept), [&](int64_t first, std::span<float> values) {
    for (float& value : values) value = repeated[first++ % region.cols];
  });
}

}  // namespace eagerpipe
