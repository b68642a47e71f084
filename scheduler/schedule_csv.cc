#include "scheduler/schedule_csv.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace eagerpipe {
namespace {

constexpr const char* kDigits = "0123456789";

std::optional<Job> ParseJob(absl::string_view cell) {
  const auto read = [](absl::string_view text, int& number) {
    return text.find_first_not_of(kDigits) == absl::string_view::npos && absl::SimpleAtoi(text, &number);
  };
  const size_t letter = cell.find_first_not_of(kDigits), dot = cell.find('.');
  Job job;
  if (letter == absl::string_view::npos || !absl::StrContains("FBIW", cell[letter]) ||
      !read(cell.substr(0, letter), job.stage) ||
      !read(cell.substr(0, dot).substr(letter + 1), job.micro_batch) ||
      (dot != absl::string_view::npos && !read(cell.substr(dot + 1), job.slice))) {
    return std::nullopt;
  }
  job.slices = job.slice > 0 ? 2 : 1;  // for messages, until all are counted
  job.kind = static_cast<JobKind>(cell[letter]);
  return job;
}

bool IsNotCompute(absl::string_view cell) {
  const size_t first = cell.find_first_not_of(kDigits);
  if (first == absl::string_view::npos) return false;
  const std::set<absl::string_view> names = {"SEND_F",  "RECV_F",  "SEND_B",      "RECV_B",
                                             "UNSHARD", "RESHARD", "REDUCE_GRAD", "OVERLAP_F_B"};
  return names.contains(cell.substr(first, cell.find_last_not_of(kDigits) + 1 - first));
}

// A stage belongs to the first rank that names it; `CheckCoverage` refuses it on any other.
absl::Status AddJob(Schedule& schedule, const Job& job) {
  if (job.stage >= kMaxRanks || job.micro_batch >= kMaxStageMicroBatches || job.slice >= kMaxSlices) {
    return absl::InvalidArgumentError(
        absl::StrFormat("job %s passes the limit of %d stages, %d micro-batches or %d slices", ToString(job),
                        kMaxRanks, kMaxStageMicroBatches, kMaxSlices));
  }
  if (job.stage >= schedule.stages()) schedule.stage_rank.resize(job.stage + 1, -1);
  if (schedule.stage_rank[job.stage] < 0) schedule.stage_rank[job.stage] = schedule.ranks() - 1;
  schedule.micro_batches = std::max(schedule.micro_batches, job.micro_batch + 1);
  schedule.slices = std::max(schedule.slices, job.slice + 1);
  schedule.jobs.back().push_back(job);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Schedule> ParseScheduleCsv(absl::string_view text) {
  if (absl::StrContains(text, '\0'))
    return absl::InvalidArgumentError("it has zero bytes; save it as CSV in UTF-8");
  const std::string lines =
      absl::StrReplaceAll(absl::AsciiStrToUpper(absl::StripPrefix(text, "\xEF\xBB\xBF")),
                          {{"\r\n", "\n"}, {"\r", "\n"}, {"\xC2\xA0", " "}});
  Schedule schedule;
  int line_number = 0;
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    if (++line_number == 1 && absl::StartsWith(line, "SEP=")) continue;  // Excel's note of the separator
    bool has_jobs = false;
    // No job contains a separator, so quotes can be dropped. Brackets hold a pair that PyTorch overlaps.
    for (const absl::string_view cell :
         absl::StrSplit(line, absl::ByAnyChar(",;|\t \"()"), absl::SkipEmpty())) {
      if (IsNotCompute(cell)) continue;
      const std::optional<Job> job = ParseJob(cell);
      if (!job) {
        return absl::InvalidArgumentError(
            absl::StrFormat("line %d has '%s', which is not a job: a stage, F, B, I or W, and a micro-batch, "
                            "as in 2F0. The file has a row for each rank, and no header",
                            line_number, absl::Utf8SafeCEscape(cell.substr(0, 40))));
      }
      if (!std::exchange(has_jobs, true)) schedule.jobs.emplace_back();
      if (absl::Status added = AddJob(schedule, *job); !added.ok()) return added;
    }
  }
  if (schedule.jobs.empty()) return absl::InvalidArgumentError("it has no jobs");
  for (std::vector<Job>& jobs : schedule.jobs) {
    for (Job& job : jobs) job.slices = schedule.slices;
  }
  return schedule;
}

std::string ScheduleCsv(const Schedule& schedule) {
  std::string text;
  for (const std::vector<Job>& jobs : schedule.jobs) {
    text += absl::StrJoin(jobs, ",", [](std::string* out, const Job& job) { *out += ToString(job); }) + "\n";
  }
  return text;
}

absl::Status WithGrid(const absl::Status& status, const Schedule& schedule) {
  constexpr ptrdiff_t kShown = 24;  // jobs of a row, around its first mark
  const std::set<std::string> words = absl::StrSplit(status.message(), absl::ByAnyChar(" \n,"));
  const auto is_marked = [&](const Job& job) { return words.contains(ToString(job)); };
  std::string text(status.message());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    const std::vector<Job>& jobs = schedule.jobs[rank];
    const ptrdiff_t mark = std::ranges::find_if(jobs, is_marked) - jobs.begin();
    const ptrdiff_t first = mark == std::ssize(jobs) ? 0 : std::max<ptrdiff_t>(0, mark - kShown / 2);
    absl::StrAppendFormat(&text, "\nrank %d:%s", rank, first > 0 ? " ..." : "");
    for (ptrdiff_t i = first; i < std::min(first + kShown, std::ssize(jobs)); ++i) {
      text += is_marked(jobs[i]) ? "[" + ToString(jobs[i]) + "]" : " " + ToString(jobs[i]) + " ";
    }
    if (first + kShown < std::ssize(jobs)) text += "...";
  }
  return status.ok() ? status : absl::Status(status.code(), text);
}

}  // namespace eagerpipe
