#pragma once

#include <algorithm>
#include <vector>

namespace eagerpipe {

// Of an even number of values, the lower of the middle two. `values` is not empty.
inline double LowerMedian(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace eagerpipe
