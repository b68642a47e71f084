#include "runtime/checkpoint/blocks.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace eagerpipe {

std::string BlockName(const std::string& name, const Block& block) {
  return absl::StrFormat("%s[%d:%d,%d:%d]", name, block.first_row, block.first_row + block.rows,
                         block.first_col, block.first_col + block.cols);
}

std::pair<std::string, std::optional<Block>> ParseBlockName(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(text, absl::ByAnyChar("[:,]"));
  std::array<uint32_t, 4> bounds{};
  if (words.size() != bounds.size() + 2) return {text, std::nullopt};
  for (size_t i = 0; i < bounds.size(); ++i) {
    if (!absl::SimpleAtoi(words[i + 1], &bounds[i])) return {text, std::nullopt};
  }
  return {words[0],
          Block{bounds[0], int64_t{bounds[1]} - bounds[0], bounds[2], int64_t{bounds[3]} - bounds[2]}};
}

void CopyOverlap(std::span<float> to, const Block& to_block, std::span<const float> from,
                 const Block& from_block) {
  const Block both = Overlap(to_block, from_block);
  for (int64_t row = both.first_row; row < both.first_row + both.rows && both.cols > 0; ++row)
    std::copy_n(&from[from_block.IndexOf(row, both.first_col)], both.cols,
                &to[to_block.IndexOf(row, both.first_col)]);
}

std::vector<Block> BlocksOfParts(const ParameterSpec& spec) {
  std::vector<Block> blocks;
  int64_t first = 0;
  for (const HfPart& part : spec.parts)
    blocks.push_back({std::exchange(first, first + part.rows), part.rows, 0, WholeOf(spec).cols});
  return blocks;
}

}  // namespace eagerpipe
