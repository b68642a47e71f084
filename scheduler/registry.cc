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
      {"fthenb", FThenB}, {"1f1b", OneFOneB}, {"eager1f1b", Eager1F1B}};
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

absl::StatusOr<Schedule> BuildSchedule(const std::string& name, int ranks, int micro_batches) {
  const NamedSchedule* entry = FindSchedule(name);
  if (entry == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("unknown schedule '", name, "'; choose one of ", absl::StrJoin(ScheduleNames(), ", ")));
  }
  if (absl::Status size = CheckScheduleSize(ranks, micro_batches); !size.ok()) return size;
  return entry->build(ranks, micro_batches);
}

}  // namespace eagerpipe
