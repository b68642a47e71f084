#include "launch/flags/flag_parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "launch/flags/flag_table.h"
#include "launch/flags/shell_words.h"
#include "runtime/base/json_file.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

class FlagParser {
 public:
  explicit FlagParser(Command command) : takes_folders_(command == kReport), flags_(FlagsOf(command)) {}

  absl::Status Parse(std::span<const std::string> words, int depth) {
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string& word = words[i];
      if (!absl::StartsWith(word, "-")) {
        if (!takes_folders_) return Invalid("'%s' is not a flag; flags look like --name value", word);
        settings_.folders.push_back(word);
        continue;
      }
      const size_t equals = word.find('=');
      const std::string name = CanonicalName(word.substr(0, equals));
      const Flag* flag = nullptr;
      if (name != "flagfile") {
        EP_ASSIGN_OR_RETURN(flag, Find(name));
      }
      const bool is_switch = flag != nullptr && flag->IsSwitch();
      const bool next_is_value =
          i + 1 < words.size() && !absl::StartsWith(words[i + 1], is_switch ? "-" : "--");
      if (equals == std::string::npos && !next_is_value && !is_switch)
        return Invalid("--%s needs a value", name);
      std::string value = equals != std::string::npos ? word.substr(equals + 1)
                          : next_is_value             ? words[++i]
                                                      : "true";
      if (depth == 0 && equals != std::string::npos) value = WithHome(value);  // which shells leave to us
      if (depth == 0 && flag != nullptr) settings_.given_directly.insert(flag->name);
      EP_RETURN_IF_ERROR(flag != nullptr ? flag->Set(settings_, value) : ParseFile(value, depth + 1));
    }
    return absl::OkStatus();
  }

  const Settings& settings() const { return settings_; }

 private:
  static std::string CanonicalName(const std::string& typed) {
    const absl::string_view bare = absl::StripPrefix(absl::StripPrefix(typed, "-"), "-");
    return absl::StrReplaceAll(absl::AsciiStrToLower(bare), {{"_", "-"}});
  }

  absl::StatusOr<const Flag*> Find(const std::string& name) const {
    std::vector<std::string> names = {"flagfile", "help"};
    for (const Flag* flag : flags_) {
      if (flag->name == name) return flag;
      names.emplace_back(flag->name);
    }
    return Invalid("unknown flag --%s; the nearest is --%s, and --help lists all", name,
                   Nearest(name, names));
  }

  absl::Status ParseFile(const std::string& path, int depth) {
    constexpr int kMaxDepth = 8;
    if (depth > kMaxDepth)
      return Invalid("flag files nest more than %d deep; does %s include itself?", kMaxDepth, path);
    EP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
    if (absl::StrContains(text, '\0')) return Invalid("%s has zero bytes; save it as UTF-8 text", path);
    const std::string lines =
        absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}, {"\r", "\n"}});
    int number = 0;
    for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
      const absl::StatusOr<std::vector<std::string>> words = SplitWords(line);
      EP_RETURN_IF_ERROR(
          WithContext(absl::StrCat(path, ":", ++number), words.ok() ? Parse(*words, depth) : words.status()));
    }
    return absl::OkStatus();
  }

  bool takes_folders_;
  std::vector<const Flag*> flags_;
  Settings settings_;
};

}  // namespace

absl::StatusOr<Settings> ParseFlags(Command command, std::span<const std::string> arguments) {
  FlagParser parser(command);
  EP_RETURN_IF_ERROR(parser.Parse(arguments, 0));
  return parser.settings();
}

std::string FlagFileText(Command command, const Settings& settings) {
  Settings portable = settings;
  portable.output_dir = portable.log_dir = std::nullopt;
  std::string text;
  for (const Flag* flag : FlagsOf(command)) {
    if (const auto value = flag->Get(portable))
      absl::StrAppend(&text, "--", flag->name, "=", ShellQuoted(ToString(*value)), "\n");
  }
  return text;
}

absl::Status NotBoth(bool first_given, const char* first, bool second_given, const char* second) {
  return first_given && second_given ? Invalid("give --%s or --%s, not both", first, second)
                                     : absl::OkStatus();
}

}  // namespace eagerpipe
