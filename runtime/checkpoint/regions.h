#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/params/sharding.h"

namespace eagerpipe {

// How a checkpoint names a region of a tensor, as in "head.out[0:64,0:24]".
std::string RegionName(const std::string& name, const Region& region);

// The reverse. A plain name has no region: it is the whole tensor.
std::pair<std::string, std::optional<Region>> ParseRegionName(const std::string& text);

// A vector is a row there.
inline std::vector<int64_t> ShapeInFile(const Region& region, bool is_vector) {
  return is_vector ? std::vector{region.cols, region.rows} : std::vector{region.rows, region.cols};
}

// Copies the elements that both regions hold.
void CopyOverlap(std::span<float> to, const Region& to_region, std::span<const float> from,
                 const Region& from_region);

// The rows of the whole parameter that each of its Hugging Face tensors holds.
std::vector<Region> RegionsOfParts(const ParameterSpec& spec);

}  // namespace eagerpipe
