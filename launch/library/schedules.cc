#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "launch/library/errors.h"
#include "runtime/base/status.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

using UsersBuilder = std::function<api::Schedule(const api::ScheduleSize&)>;

std::map<std::string, absl::Status> schedule_failures;  // by lower-case name

// An exception must not leave here: the other ranks would wait for this one.
absl::StatusOr<api::Schedule> CallBuilder(const UsersBuilder& build, const ScheduleSize& size) {
  try {
    return build({size.ranks, size.micro_batches, size.stages_per_rank});
  } catch (const std::exception& error) {
    return Invalid("it threw: %s", error.what());
  } catch (...) {
    return Invalid("it threw something that is not a std::exception");
  }
}

// Through the text form, whose reader places the stages and checks the limits.
absl::StatusOr<Schedule> BuildUsersSchedule(const UsersBuilder& build, const ScheduleSize& size) {
  EP_ASSIGN_OR_RETURN(const api::Schedule rows, CallBuilder(build, size));
  Schedule unplaced;
  for (const std::vector<api::Job>& row : rows) {
    const size_t rank = unplaced.jobs.size();
    if (row.empty()) return Invalid("it gives rank %d no jobs", rank);
    unplaced.jobs.emplace_back();
    for (const auto& [stage, pass, micro_batch] : row) {
      const Job& job = unplaced.jobs[rank].emplace_back(Job{stage, static_cast<JobKind>(pass), micro_batch});
      if (stage < 0 || micro_batch < 0)
        return Invalid("job %s on rank %d has a negative number; both count from 0", ToString(job), rank);
    }
  }
  return ParseScheduleCsv(ScheduleCsv(unplaced));
}

}  // namespace

absl::Status TakeScheduleFailure(const std::string& name) {
  const auto entry = schedule_failures.extract(absl::AsciiStrToLower(name));
  return entry ? entry.mapped() : absl::OkStatus();
}

void api::RegisterSchedule(const std::string& name, UsersBuilder build) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '-' || letter == '_';
  };
  if (name.empty() || !std::ranges::all_of(name, is_plain) || absl::EqualsIgnoreCase(name, "auto"))
    throw Error("a schedule cannot be named '" + name + "'; use letters, digits, - and _, and not 'auto'");
  // An empty schedule fits no run, so the ranks agree on an error, and `auto` passes it over.
  ThrowIfError(eagerpipe::RegisterSchedule(name, [name, build = std::move(build)](const auto& size) {
    const auto schedule = BuildUsersSchedule(build, size);
    schedule_failures[absl::AsciiStrToLower(name)] =
        WithContext(absl::StrFormat("schedule %s, for %d ranks and %d micro-batches", name, size.ranks,
                                    size.micro_batches),
                    schedule.status());
    return schedule.value_or(eagerpipe::Schedule());
  }));
}

}  // namespace eagerpipe
