#include "launch/flags/flag_parser.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "launch/flags/flag_table.h"
#include "launch/flags/megatron/foreign_flags.h"
#include "launch/flags/megatron/translation.h"
#include "launch/flags/shell_words.h"
#include "runtime/base/json_file.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

class FlagParser {
 public:
  explicit FlagParser(Command command) : command_(command), flags_(FlagsOf(command)) {}

  // Fails only on a flag file that cannot be read. `place` opens what is said of these words.
  absl::Status Parse(std::span<const std::string> words, int depth, const std::string& place) {
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string& word = words[i];
      if (!IsFlagWord(word)) {
        TakeLooseWord(word, place);
        continue;
      }
      const size_t equals = word.find('=');
      const std::string name = CanonicalName(word.substr(0, equals));
      std::optional<std::string> value;
      if (equals != std::string::npos) value = word.substr(equals + 1);
      if (value && depth == 0) value = WithHome(*value);  // which shells leave to us
      open_list_ = nullptr;
      open_foreign_ = nullptr;

      const Flag* flag = Find(name);
      if (flag == nullptr && name != "flagfile") {
        TakeOtherFlag(name, value.value_or(""), place);
        continue;
      }
      const bool is_switch = flag != nullptr && flag->IsSwitch();
      if (!value && i + 1 < words.size() && !absl::StartsWith(words[i + 1], is_switch ? "-" : "--"))
        value = words[++i];
      if (!value && !is_switch) {
        RefuseValue(place, Invalid("--%s needs a value", name));
      } else if (flag == nullptr) {
        EP_RETURN_IF_ERROR(ParseFile(*value, depth + 1));
      } else {
        if (depth == 0) settings_.given_directly.insert(flag->name);
        RefuseValue(place, flag->Set(settings_, value.value_or("true")));
        if (flag->IsList()) open_list_ = flag;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Settings> Finish(int ranks) && {
    for (const auto& [name, value] : foreign_) {
      if (const absl::Status status = CheckHasNoEffect(name, value, settings_); !status.ok())
        problems_.emplace_back(status.message());
    }
    if (TakesMegatronFlags() && !has_bad_value_)
      std::ranges::move(TranslateMegatronFlags(command_, ranks, foreign_, settings_),
                        std::back_inserter(problems_));
    if (problems_.empty()) return std::move(settings_);
    if (problems_.size() == 1) return Invalid("%s", problems_[0]);
    return Invalid("the flags have %d problems:\n  %s", problems_.size(), absl::StrJoin(problems_, "\n  "));
  }

 private:
  static bool IsFlagWord(const std::string& word) {
    double negative = 0;
    return word.starts_with('-') && !absl::SimpleAtod(word, &negative);
  }

  static std::string CanonicalName(const std::string& typed) {
    const absl::string_view bare = absl::StripPrefix(absl::StripPrefix(typed, "-"), "-");
    return absl::StrReplaceAll(absl::AsciiStrToLower(bare), {{"_", "-"}});
  }

  bool TakesMegatronFlags() const { return Find("num-layers") != nullptr; }

  const Flag* Find(const std::string& name) const {
    const auto found = std::ranges::find(flags_, name, &Flag::name);
    return found != flags_.end() ? *found : nullptr;
  }

  void RefuseValue(const std::string& place, const absl::Status& status) {
    if (status.ok()) return;
    problems_.push_back(absl::StrCat(place, status.message()));
    has_bad_value_ = true;
  }

  // Only a slip of the finger gets a hint: a name that is further off means something else.
  std::string UnknownFlag(const std::string& name) const {
    std::vector<std::string> names = {"flagfile", "help"};
    for (const Flag* flag : flags_) names.emplace_back(flag->name);
    const std::string nearest = Nearest(name, names);
    const bool is_slip = name.size() > 2 && EditDistance(name, nearest) <= (name.size() < 6 ? 1U : 2U);
    return absl::StrCat("unknown flag --", name, "; ",
                        is_slip ? "the nearest is --" + nearest + ", and " : "", "--help lists all");
  }

  // How many values it takes is not known, so all words up to the next flag are its own.
  void TakeOtherFlag(const std::string& name, const std::string& value, const std::string& place) {
    const bool is_foreign = TakesMegatronFlags() && IsForeignFlag(name);
    if (!is_foreign) problems_.push_back(place + UnknownFlag(name));
    open_foreign_ = is_foreign ? &foreign_[name] : &value_of_unknown_;
    *open_foreign_ = value;
  }

  void TakeLooseWord(const std::string& word, const std::string& place) {
    if (open_foreign_ != nullptr) {
      absl::StrAppend(open_foreign_, open_foreign_->empty() ? "" : " ", word);
    } else if (open_list_ != nullptr) {
      const std::string list = ToString(*open_list_->Get(settings_));
      // A shell's glob gives both of a prefix's files.
      if (word.ends_with(".idx") && list.ends_with(absl::StrCat(absl::StripSuffix(word, "idx"), "bin")))
        return;
      RefuseValue(place, open_list_->Set(settings_, absl::StrCat(list, ",", word)));
    } else if (command_ == kReport) {
      settings_.folders.push_back(word);
    } else {
      problems_.push_back(absl::StrCat(place, "'", word, "' is not a flag; flags look like --name value"));
    }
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
      const std::string place = absl::StrCat(path, ":", ++number);
      const absl::StatusOr<std::vector<std::string>> words = SplitWords(line);
      EP_RETURN_IF_ERROR(
          WithContext(place, words.ok() ? Parse(*words, depth, place + ": ") : words.status()));
    }
    open_list_ = nullptr;
    open_foreign_ = nullptr;
    return absl::OkStatus();
  }

  Command command_;
  std::vector<const Flag*> flags_;
  Settings settings_;
  ForeignFlags foreign_;
  std::vector<std::string> problems_;
  bool has_bad_value_ = false;  // which nothing may be worked out from

  // The last flag, if more words may belong to it, even on later lines.
  const Flag* open_list_ = nullptr;
  std::string* open_foreign_ = nullptr;
  std::string value_of_unknown_;
};

}  // namespace

absl::StatusOr<Settings> ParseFlags(Command command, std::span<const std::string> arguments, int ranks) {
  FlagParser parser(command);
  EP_RETURN_IF_ERROR(parser.Parse(arguments, 0, ""));
  return std::move(parser).Finish(ranks);
}

std::string FlagFileText(Command command, const Settings& settings) {
  Settings portable = settings;
  portable.output_dir = portable.log_dir = portable.tensorboard_dir = std::nullopt;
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
