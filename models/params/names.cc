#include "models/params/names.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

bool MatchesAny(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD | FNM_EXTMATCH) == 0;
  });
}

// To a shell, [8-15] is a set of characters. Here it becomes @(8|9|...|15).
std::string WithNumberRanges(std::string pattern) {
  constexpr int kLargest = 1024;  // of a model's blocks
  for (size_t open = pattern.find('['); open != std::string::npos; open = pattern.find('[', open + 1)) {
    const size_t close = pattern.find(']', open);
    const std::pair<std::string, std::string> ends =
        absl::StrSplit(pattern.substr(open + 1, close - open - 1), absl::MaxSplits('-', 1));
    int first = 0, last = 0;
    if (close == std::string::npos || !absl::SimpleAtoi(ends.first, &first) ||
        !absl::SimpleAtoi(ends.second, &last) || first > last)
      continue;
    std::string numbers = absl::StrCat("@(", first);
    while (first < std::min(last, kLargest)) absl::StrAppend(&numbers, "|", ++first);
    pattern.replace(open, close + 1 - open, numbers + ")");
  }
  return pattern;
}

}  // namespace

// msprobe's names may start with a virtual stage, as in "0:", and prefixes may end in a dot.
NamePattern::NamePattern(std::string_view typed) {
  if (const size_t colon = typed.find(':');
      colon != typed.npos && typed.find_first_not_of(" 0123456789") == colon)
    typed.remove_prefix(colon + 1);
  pattern_ =
      WithNumberRanges(std::string(absl::StripSuffix(absl::StripAsciiWhitespace(std::string(typed)), ".")));
}

bool NamePattern::Names(const std::vector<std::string>& names) const { return MatchesAny(pattern_, names); }

bool NamePattern::Covers(const std::vector<std::string>& names) const {
  return Names(names) || MatchesAny(pattern_ + ".*", names);
}

std::string NearestNames(const std::string& typed, std::vector<std::string> known) {
  constexpr size_t kSuggestions = 3;
  std::vector<std::string> nearest;
  while (nearest.size() < kSuggestions && !known.empty())
    std::erase(known, nearest.emplace_back(Nearest(typed, known)));
  return absl::StrJoin(nearest, ", ");
}

}  // namespace eagerpipe
