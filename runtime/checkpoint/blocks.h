#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/sharding.h"

namespace eagerpipe {

// How a checkpoint names a block of a tensor, as in "head.out[0:64,0:24]".
std::string BlockName(const std::string& name, const Block& block);

// The reverse. A plain name has no block: it is the whole tensor.
std::pair<std::string, std::optional<Block>> ParseBlockName(const std::string& text);

// A vector is a row there.
inline std::vector<int64_t> ShapeInFile(const Block& block, bool is_vector) {
  return is_vector ? std::vector{block.cols, block.rows} : std::vector{block.rows, block.cols};
}

// Copies the elements that both blocks hold.
void CopyOverlap(std::span<float> to, const Block& to_block, std::span<const float> from,
                 const Block& from_block);

// The rows of the whole parameter that each of its Hugging Face tensors holds.
std::vector<Block> BlocksOfParts(const ParameterSpec& spec);

}  // namespace eagerpipe
