#include "runtime/data/blend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace eagerpipe {

Blend::Blend(const std::vector<double>& weights) {
  constexpr long double kResolution = 1e12;  // decimal, so that 0.7 and 0.3 are exactly 7 to 3
  const long double total = std::accumulate(weights.begin(), weights.end(), 0.0L);
  for (const double weight : weights) {
    weight_before_.push_back(weight_before_.back() +
                             std::max(std::llround(weight / total * kResolution), 1LL));
  }
}

int64_t Blend::TakenByFirstHalf(int begin, int end, int64_t positions) const {
  const __int128_t half = weight_before_[std::midpoint(begin, end)] - weight_before_[begin];
  const int64_t whole = weight_before_[end] - weight_before_[begin];
  return static_cast<int64_t>((positions * half + whole / 2) / whole);
}

Blend::Pick Blend::At(int64_t position) const {
  int begin = 0;
  for (int end = sources(); end - begin > 1;) {
    const int64_t before = TakenByFirstHalf(begin, end, position);
    const bool in_first_half = TakenByFirstHalf(begin, end, position + 1) > before;
    position = in_first_half ? before : position - before;
    (in_first_half ? end : begin) = std::midpoint(begin, end);
  }
  return {begin, position};
}

int64_t Blend::Taken(int source, int64_t positions) const {
  for (int begin = 0, end = sources(); end - begin > 1;) {
    const int64_t taken = TakenByFirstHalf(begin, end, positions);
    const bool in_first_half = source < std::midpoint(begin, end);
    positions = in_first_half ? taken : positions - taken;
    (in_first_half ? end : begin) = std::midpoint(begin, end);
  }
  return positions;
}

double Blend::Share(int source) const {
  return static_cast<double>(weight_before_[source + 1] - weight_before_[source]) /
         static_cast<double>(weight_before_.back());
}

}  // namespace eagerpipe
