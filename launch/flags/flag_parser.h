#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"

namespace eagerpipe {

// Names ignore case, and - and _ are alike. "--flag value" equals "--flag=value"; a switch alone is true.
// "--flagfile FILE" stands for the file's flags, as `SplitWords` reads them. The last value of a flag wins.
// Megatron-LM's flags become ours, for a run of `ranks` ranks. One error names every flag that is refused.
absl::StatusOr<Settings> ParseFlags(Command command, std::span<const std::string> arguments, int ranks);

// A flag file that gives the same run, leaving out where its output goes.
std::string FlagFileText(Command command, const Settings& settings);

absl::Status NotBoth(bool first_given, const char* first, bool second_given, const char* second);

}  // namespace eagerpipe
