#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "kernels/formulas.h"

namespace eagerpipe {

// Where `index` goes in a random permutation of [0, count), in constant time and with no table: a Feistel
// network over the next even power of two, repeated until it lands inside the range.
inline uint64_t Permute(uint64_t index, uint64_t count, uint64_t seed) {
  constexpr int kRounds = 6;
  const int half_bits = (static_cast<int>(std::bit_width(count - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits, right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (RandomBits(RandomBits(seed, round), right) & mask));
    }
    index = left << half_bits | right;
  } while (index >= count);
  return index;
}

}  // namespace eagerpipe
