#include "models/params/names.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

bool MatchesAny(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
  });
}

}  // namespace

// msprobe's names may start with a virtual stage, as in "0:", and prefixes may end in a dot.
NamePattern::NamePattern(std::string_view typed) {
  if (const size_t colon = typed.find(':');
      colon != typed.npos && typed.find_first_not_of(" 0123456789") == colon)
    typed.remove_prefix(colon + 1);
  pattern_ = std::string(absl::StripSuffix(absl::StripAsciiWhitespace(std::string(typed)), "."));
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
