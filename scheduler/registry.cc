#include "scheduler/registry.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "scheduler/builtin_schedules.h"

namespace eagerpipe {
namespace {

struct NamedSchedule {
  std::string name;
  ScheduleBuilder build;
};

std::vector<NamedSchedule>& Registry() {
  static std::vector<NamedSchedule> registry = {
      {"fthenb", FThenB},           {"1f1b", OneFOneB},      {"eager1f1b", Eager1F1B},
      {"interleaved", Interleaved}, {"zb-h1", ZeroBubbleH1}, {"zb-h2", ZeroBubbleH2},
      {"zb-v", ZeroBubbleV},
  };
  return registry;
}

const NamedSchedule* FindSchedule(const std::string& name) {
  const auto found = std::ranges::find_if(
      Registry(), [&](const NamedSchedule& entry) { return absl::EqualsIgnoreCase(entry.name, name); });
  return found == Registry().end() ? nullptr : &*found;
}

}  // namespace

absl::Status RegisterSchedule(const std::string& name, ScheduleBuilder builder) {
  if (FindSchedule(name) != nullptr) {
    return absl::AlreadyExistsError(absl::StrCat("a schedule named '", name, "' is already registered"));
  }
  Registry().push_back({absl::AsciiStrToLower(name), std::move(builder)});
  return absl::OkStatus();
}

std::vector<std::string> ScheduleNames() {
  std::vector<std::string> names;
  for (const NamedSchedule& entry : Registry()) names.push_back(entry.name);
  return names;
}

absl::StatusOr<Schedule> BuildSchedule(const std::string& name, const ScheduleSize& size) {
  const NamedSchedule* entry = FindSchedule(name);
  if (entry == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("unknown schedule '", name, "'; choose one of ",
                                                   absl::StrJoin(ScheduleNames(), ", "),
                                                   ", auto, or a .csv file"));
  }
  if (absl::Status limits = CheckScheduleSize(size.ranks, size.micro_batches, size.slices); !limits.ok())
    return limits;
  if (absl::Status limits = CheckScheduleSize(size.ranks * size.stages_per_rank, 1);
      !limits.ok() && size.stages_per_rank > 2)
    return limits;
  return entry->build(size);
}

}  // namespace eagerpipe
