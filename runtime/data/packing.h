#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace eagerpipe {

// Items put whole into as few bins as best-fit-decreasing finds. Bins are in the order of their first item.
class Packing {
 public:
  // Items of size 0, and those larger than `capacity`, are left out.
  Packing(std::span<const int64_t> sizes, int capacity);

  int64_t bins() const { return std::ssize(first_item_) - 1; }

  // Places in `sizes`, rising.
  std::span<const int64_t> Items(int64_t bin) const {
    return {items_.begin() + first_item_[bin], items_.begin() + first_item_[bin + 1]};
  }

  int64_t packed_size() const { return packed_size_; }
  int64_t too_large() const { return too_large_; }

 private:
  std::vector<int64_t> items_, first_item_;
  int64_t packed_size_ = 0, too_large_ = 0;
};

}  // namespace eagerpipe
