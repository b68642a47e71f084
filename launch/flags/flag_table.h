#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "launch/flags/settings.h"

namespace eagerpipe {

template <typename... Types>
using MemberOfSettings = std::variant<Types Settings::*..., std::optional<Types> Settings::*...>;

using FlagValue = std::variant<bool, int64_t, double, std::string>;

struct Flag {
  const char* name;
  MemberOfSettings<bool, int, int64_t, double, std::string> member;
  std::string help;
  double lowest = 0, highest = std::numeric_limits<int>::max();  // of a number
  std::vector<std::string> choices;                              // of a word, in lower case
  int commands = kTrain | kBench | kPlan | kEval;

  bool IsSwitch() const;
  bool IsList() const;  // of paths, which may also come as several words
  absl::Status Set(Settings& settings, const std::string& text) const;
  std::optional<FlagValue> Get(const Settings& settings) const;
};

// `flag`, limited to some words or to some commands.
Flag Choice(Flag flag, std::vector<std::string> choices);
Flag Only(int commands, Flag flag);

std::vector<Flag> DataFlags();
std::vector<Flag> PipelineFlags();
std::vector<Flag> ScaleFlags();
std::vector<Flag> DeviceFlags();
std::vector<Flag> PlanFlags();
std::vector<Flag> ShapeFlags();
std::vector<Flag> MegatronFlags();

struct FlagTopic {
  const char* title;
  std::vector<Flag> flags;
  int unused_by = 0;  // commands that take these flags only so that they can read the flag file of a run
};

// Every flag, in the order of --help.
const std::vector<FlagTopic>& FlagTopics();

// The flags of one command.
std::vector<const Flag*> FlagsOf(Command command);

// Text that `Flag::Set` turns back into the same value.
std::string ToString(const FlagValue& value);

}  // namespace eagerpipe
