#include "runtime/base/shell_quote.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace eagerpipe {

std::string ShellQuoted(const std::string& word) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("-_./,+:=@", letter);
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return "'" + absl::StrReplaceAll(word, {{"'", R"('"'"')"}}) + "'";
}

}  // namespace eagerpipe
