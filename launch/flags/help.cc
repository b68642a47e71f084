#include "launch/flags/help.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "launch/flags/flag_table.h"
#include "runtime/base/text.h"

namespace eagerpipe {

std::string FlagHelp(Command command) {
  constexpr int kIndent = 24;
  std::string text;
  for (const FlagTopic& topic : FlagTopics()) {
    if ((topic.unused_by & command) != 0) continue;
    std::string lines;
    for (const Flag& flag : topic.flags) {
      if ((flag.commands & command) == 0) continue;
      std::string help = flag.help;
      if (!flag.choices.empty()) absl::StrAppend(&help, ". One of ", absl::StrJoin(flag.choices, ", "));
      if (const auto value = flag.Get(Settings()))
        absl::StrAppend(&help, " (default: ", ToString(*value), ")");
      const std::string name = absl::StrCat("  --", flag.name);
      lines += name.size() < kIndent ? Wrap(help, kIndent).replace(0, name.size(), name)
                                     : name + "\n" + Wrap(help, kIndent);
    }
    if (!lines.empty()) absl::StrAppend(&text, "\n", topic.title, "\n", lines);
  }
  return text + "\n--flagfile FILE reads flags from a file, such as the run.flags that every run saves.\n";
}

}  // namespace eagerpipe
