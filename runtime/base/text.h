#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace eagerpipe {

// The items between commas, trimmed.
std::vector<std::string> SplitList(const std::string& list);

// How many letters must be added, removed or replaced.
size_t EditDistance(const std::string& from, const std::string& to);

// The one of `known` that takes the fewest edits to reach.
std::string Nearest(const std::string& word, const std::vector<std::string>& known);

// "1.25 GiB", or MiB below a tenth of that.
std::string FormatBytes(int64_t bytes);

// Aligned columns under a header row. A column whose cells all start with a digit aligns right.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// `text` broken into lines of at most 100 columns, each after `indent` spaces.
std::string Wrap(const std::string& text, int indent);

// "12,345"
std::string WithCommas(double number);

// "45s", "12m05s" or "3h20m".
std::string FormatDuration(double seconds);

}  // namespace eagerpipe
