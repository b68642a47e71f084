#pragma once

#include <cstdint>
#include <vector>

namespace eagerpipe {

// Deals the positions 0, 1, 2... out to weighted sources, with no table. The sources are halved again and
// again, and each halving deals its positions as evenly as a line is drawn on a grid. So after any number of
// positions, each source is within half a sample for each halving of its share.
class Blend {
 public:
  struct Pick {
    int source = 0;
    int64_t index = 0;  // how many earlier positions went to this source
  };

  Blend() = default;
  explicit Blend(const std::vector<double>& weights);

  Pick At(int64_t position) const;

  // How many of the first `positions` go to `source`.
  int64_t Taken(int source, int64_t positions) const;

  double Share(int source) const;

 private:
  int sources() const { return static_cast<int>(weight_before_.size()) - 1; }

  // How many of the first `positions` of sources [begin, end) go to the first half of them.
  int64_t TakenByFirstHalf(int begin, int end, int64_t positions) const;

  std::vector<int64_t> weight_before_ = {0};  // each source, then the total
};

}  // namespace eagerpipe
