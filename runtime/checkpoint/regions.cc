#include "runtime/checkpoint/regions.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace eagerpipe {

std::string RegionName(const std::string& name, const Region& region) {
  return absl::StrFormat("%s[%d:%d,%d:%d]", name, region.first_row, region.first_row + region.rows,
                         region.first_col, region.first_col + region.cols);
}

std::pair<std::string, std::optional<Region>> ParseRegionName(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(text, absl::ByAnyChar("[:,]"));
  std::array<uint32_t, 4> bounds{};
  if (words.size() != bounds.size() + 2) return {text, std::nullopt};
  for (size_t i = 0; i < bounds.size(); ++i) {
    if (!absl::SimpleAtoi(words[i + 1], &bounds[i])) return {text, std::nullopt};
  }
  return {words[0],
          Region{bounds[0], int64_t{bounds[1]} - bounds[0], bounds[2], int64_t{bounds[3]} - bounds[2]}};
}

void CopyOverlap(std::span<float> to, const Region& to_region, std::span<const float> from,
                 const Region& from_region) {
  const Region both = Overlap(to_region, from_region);
  for (int64_t row = both.first_row; row < both.first_row + both.rows && both.cols > 0; ++row)
    std::copy_n(&from[from_region.IndexOf(row, both.first_col)], both.cols,
                &to[to_region.IndexOf(row, both.first_col)]);
}

std::vector<Region> RegionsOfParts(const ParameterSpec& spec) {
  std::vector<Region> regions;
  int64_t first = 0;
  for (const HfPart& part : spec.parts)
    regions.push_back({std::exchange(first, first + part.rows), part.rows, 0, WholeOf(spec).cols});
  return regions;
}

}  // namespace eagerpipe
