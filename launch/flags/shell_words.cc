#include "launch/flags/shell_words.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Takes letters off the front of `rest` while they are alphanumeric or among `others`.
std::string TakeName(absl::string_view& rest, absl::string_view others) {
  const auto* end = std::ranges::find_if_not(
      rest, [&](char letter) { return absl::ascii_isalnum(letter) || absl::StrContains(others, letter); });
  std::string name(rest.begin(), end);
  rest.remove_prefix(name.size());
  return name;
}

// `rest` follows a dollar sign.
absl::StatusOr<std::string> TakeVariable(absl::string_view& rest) {
  const bool has_braces = absl::ConsumePrefix(&rest, "{");
  const std::string name = TakeName(rest, "_");
  if (has_braces ? !absl::ConsumePrefix(&rest, "}") : name.empty() && absl::StartsWith(rest, "("))
    return Invalid("a flag file takes $NAME and ${NAME}, and no more of a shell; write a plain $ as \\$");
  if (name.empty() && !has_braces) return "$";
  const char* value = std::getenv(name.c_str());
  if (value == nullptr) return Invalid("$%s is not set; write a plain $ as \\$", name);
  return value;
}

// `rest` starts at the word.
absl::StatusOr<std::string> TakeWord(absl::string_view& rest) {
  std::string word;
  char quote = 0;
  while (!rest.empty() && (quote != 0 || !absl::ascii_isspace(rest[0]))) {
    const char letter = rest[0];
    rest.remove_prefix(1);
    const bool starts_value = word.empty() || (word[0] == '-' && word.find('=') == word.size() - 1);
    if (quote == 0 ? letter == '"' || letter == '\'' : letter == quote) {
      quote = quote == 0 ? letter : '\0';
    } else if (letter == '\\' && !rest.empty() &&
               (quote == 0 || (quote == '"' && absl::StrContains("\"\\$`", rest[0])))) {
      word += rest[0];
      rest.remove_prefix(1);
    } else if (letter == '$' && quote != '\'') {
      EP_ASSIGN_OR_RETURN(const std::string value, TakeVariable(rest));
      word += value;
    } else if (letter == '~' && quote == 0 && starts_value) {
      word += WithHome("~" + TakeName(rest, "_-."));
    } else {
      word += letter;
    }
  }
  if (quote != 0) return Invalid("a %c quote is not closed", quote);
  return word;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> SplitWords(absl::string_view line) {
  std::vector<std::string> words;
  absl::string_view rest = absl::StripAsciiWhitespace(line);
  // A last backslash joins two lines of a command that was pasted in.
  if ((rest.size() - rest.find_last_not_of('\\')) % 2 == 0) absl::ConsumeSuffix(&rest, "\\");
  while (!(rest = absl::StripLeadingAsciiWhitespace(rest)).empty() && rest[0] != '#') {
    EP_ASSIGN_OR_RETURN(words.emplace_back(), TakeWord(rest));
  }
  return words;
}

std::string WithHome(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, slash - 1);
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (home == nullptr) {
    const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
    if (account == nullptr) return path;
    home = account->pw_dir;
  }
  return home + path.substr(slash);
}

}  // namespace eagerpipe
