#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "runtime/data/range.h"

namespace eagerpipe {

// The shares of each file that are held out, at its end: first for validation, then for a test.
struct Split {
  double validation = 0, test = 0;

  // The part for training or for validation of a file with `units`, when the files before it have `earlier`.
  // Rounding carries over from file to file, so many small files split as one large one does.
  Range Part(bool for_validation, int64_t earlier, int64_t units) const {
    const auto count = [&](double share) -> int64_t {
      return std::llround(share * static_cast<double>(earlier + units)) -
             std::llround(share * static_cast<double>(earlier));
    };
    const int64_t test_begin = units - std::min(count(test), units - count(validation));
    const int64_t validation_begin = test_begin - count(validation);
    return for_validation ? Range{validation_begin, test_begin} : Range{0, validation_begin};
  }
};

}  // namespace eagerpipe
