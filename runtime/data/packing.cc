#include "runtime/data/packing.h"

#include <algorithm>
#include <map>

namespace eagerpipe {
namespace {

constexpr int64_t kNoBin = -1;

struct BinChoice {
  std::vector<int64_t> bin_of_item;
  std::vector<int> items_in_bin;
};

// Takes the items from the largest down, and puts each into the fullest bin that has room for it.
BinChoice ChooseBins(std::span<const int64_t> sizes, int capacity) {
  std::vector<std::vector<int64_t>> items_of_size(capacity + 1);
  for (int64_t item = 0; item < std::ssize(sizes); ++item) {
    if (sizes[item] <= capacity) items_of_size[sizes[item]].push_back(item);
  }
  BinChoice choice{.bin_of_item = std::vector(sizes.size(), kNoBin)};
  std::map<int, std::vector<int64_t>> bins_with_room;
  for (int size = capacity; size > 0; --size) {
    for (const int64_t item : items_of_size[size]) {
      auto fit = bins_with_room.lower_bound(size);
      if (fit == bins_with_room.end()) {
        fit = bins_with_room.emplace(capacity, std::vector{std::ssize(choice.items_in_bin)}).first;
        choice.items_in_bin.push_back(0);
      }
      const int64_t bin = choice.bin_of_item[item] = fit->second.back();
      ++choice.items_in_bin[bin];
      bins_with_room[fit->first - size].push_back(bin);
      fit->second.pop_back();
      if (fit->second.empty()) bins_with_room.erase(fit);
    }
  }
  return choice;
}

}  // namespace

Packing::Packing(std::span<const int64_t> sizes, int capacity) : first_item_{0} {
  const BinChoice choice = ChooseBins(sizes, capacity);
  std::vector<int64_t> next_place(choice.items_in_bin.size(), kNoBin);
  items_.resize(sizes.size() - std::ranges::count(choice.bin_of_item, kNoBin));
  for (int64_t item = 0; item < std::ssize(sizes); ++item) {
    too_large_ += sizes[item] > capacity ? 1 : 0;
    const int64_t bin = choice.bin_of_item[item];
    if (bin == kNoBin) continue;
    if (next_place[bin] == kNoBin) {
      next_place[bin] = first_item_.back();
      first_item_.push_back(first_item_.back() + choice.items_in_bin[bin]);
    }
    items_[next_place[bin]++] = item;
    packed_size_ += sizes[item];
  }
}

}  // namespace eagerpipe
