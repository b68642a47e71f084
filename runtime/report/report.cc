#include "runtime/report/report.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "report_page.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/base/stopwatch.h"
#include "runtime/report/curves.h"
#include "runtime/report/output_folder.h"
#include "runtime/report/trace_file.h"
#include "runtime/report/trace_merge.h"

namespace eagerpipe {
namespace {

constexpr int kProfileVersion = 1;

bool IsFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

absl::StatusOr<nlohmann::ordered_json> ReadProfile(const std::filesystem::path& path) {
  using Json = nlohmann::ordered_json;
  bool too_deep = false;
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) { return !(too_deep |= depth > 32); };
  Json profile = Json::parse(std::ifstream(path, std::ios::binary), limit_depth, /*allow_exceptions=*/false);
  if (too_deep || !profile.is_object() || profile["version"] != kProfileVersion ||
      !profile["cases"].is_array() || !profile["started_unix_s"].is_number() ||
      !profile["written_unix_s"].is_number()) {
    return Invalid(
        "%s is not a profile of version %d; without that file, the report shows the run's curves alone",
        path.string(), kProfileVersion);
  }
  return profile;
}

absl::StatusOr<nlohmann::ordered_json> ReadRun(const std::filesystem::path& folder) {
  const bool has_profile = IsFile(folder / kProfileFile);
  if (!has_profile && !IsFile(folder / kMetricsFile)) {
    return Invalid("%s has neither %s nor %s; give the --output-dir of a run of train or bench",
                   folder.string(), kMetricsFile, kProfileFile);
  }
  nlohmann::ordered_json run = {{"cases", nlohmann::ordered_json::array()}};
  if (has_profile) {
    EP_ASSIGN_OR_RETURN(run, ReadProfile(folder / kProfileFile));
  }
  run["curves"] = ReadCurves(folder / kMetricsFile);
  return run;
}

// The runs with a trace that overlapped another.
std::vector<std::filesystem::path> Contemporaries(const std::vector<std::filesystem::path>& folders,
                                                  const nlohmann::ordered_json& runs) {
  std::vector<std::filesystem::path> found;
  for (size_t index = 0; index < folders.size(); ++index) {
    const auto overlaps = [&run = runs[index]](const nlohmann::ordered_json& other) {
      return &other != &run && other.contains("trace") && other["started_unix_s"] < run["written_unix_s"] &&
             run["started_unix_s"] < other["written_unix_s"];
    };
    if (runs[index].contains("trace") && std::ranges::any_of(runs, overlaps)) found.push_back(folders[index]);
  }
  return found;
}

}  // namespace

absl::Status WriteProfileAndReport(const std::filesystem::path& folder, double started,
                                   const nlohmann::ordered_json& settings,
                                   const nlohmann::ordered_json& cases) {
  const double now = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  EP_RETURN_IF_ERROR(WriteWhole(folder / kProfileFile, [&](std::ostream& out) {
    out << JsonText({{"version", kProfileVersion},
                     {"started_unix_s", now - (HostMilliseconds() - started) / 1e3},
                     {"written_unix_s", now},
                     {"settings", settings},
                     {"cases", cases}},
                    -1);
    return absl::OkStatus();
  }));
  return WriteReport({folder}, folder).status();
}

absl::StatusOr<std::vector<std::filesystem::path>> WriteReport(
    const std::vector<std::filesystem::path>& run_folders, const std::filesystem::path& out_folder) {
  nlohmann::ordered_json data;
  for (const std::filesystem::path& folder : run_folders) {
    EP_ASSIGN_OR_RETURN(data["runs"].emplace_back(), ReadRun(folder));
  }
  std::error_code ignored;  // writing then fails, and says why
  std::filesystem::create_directories(out_folder, ignored);
  const std::vector<std::string> names = NamesOfRuns(run_folders);
  for (size_t index = 0; index < run_folders.size(); ++index) {
    nlohmann::ordered_json& run = data["runs"][index];
    run["name"] = names[index];
    if (const std::filesystem::path trace = run_folders[index] / kTraceFile;
        run.contains("version") && IsFile(trace))
      run["trace"] = std::filesystem::relative(trace, out_folder, ignored).string();
  }
  std::vector<std::filesystem::path> written = {out_folder / kReportFile};
  if (const auto contemporaries = Contemporaries(run_folders, data["runs"]); !contemporaries.empty()) {
    EP_RETURN_IF_ERROR(MergeTraces(contemporaries, written.emplace_back(out_folder / kMergedTraceFile)));
    data["merged_trace"] = kMergedTraceFile;
  }
  const std::pair<std::string, std::string> page = absl::StrSplit(kReportPage, "{{data}}");
  EP_RETURN_IF_ERROR(WriteWhole(written[0], [&](std::ostream& out) {
    // Without a "<", no text of the user's can end the script element that holds it.
    out << page.first << absl::StrReplaceAll(JsonLine(data), {{"<", "\\u003c"}}) << page.second;
    return absl::OkStatus();
  }));
  return written;
}

}  // namespace eagerpipe
