#include "runtime/report/trace_merge.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/report/output_folder.h"
#include "runtime/report/trace_file.h"

namespace eagerpipe {
namespace {

// What turns one run's events into the merged trace's.
struct TraceShift {
  std::string run;
  int64_t microseconds, processes;
  int64_t index, runs;  // flow ids of different runs interleave

  void Apply(nlohmann::ordered_json& event) const {
    event["pid"] = event.at("pid").get<int64_t>() + processes;
    if (event.contains("ts")) event["ts"] = event["ts"].get<double>() + static_cast<double>(microseconds);
    if (event.contains("id")) event["id"] = event["id"].get<int64_t>() * runs + index;
    if (event["name"] == "process_sort_index") event["args"]["sort_index"] = event["pid"];
    if (event["name"] == "process_name")
      event["args"]["name"] = run + ": " + event["args"]["name"].get<std::string>();
  }
};

}  // namespace

absl::Status MergeTraces(const std::vector<std::filesystem::path>& run_folders,
                         const std::filesystem::path& out_file) {
  if (run_folders.empty()) return Invalid("there are no runs to merge into %s", out_file.string());
  std::vector<TraceHeader> headers;
  for (const std::filesystem::path& folder : run_folders) {
    EP_ASSIGN_OR_RETURN(headers.emplace_back(), ReadTraceHeader(folder / kTraceFile));
    if (std::error_code ignored; std::filesystem::equivalent(folder / kTraceFile, out_file, ignored))
      return Invalid("%s is one of the traces to merge; choose another file", out_file.string());
  }
  TraceHeader merged{std::ranges::min(headers, {}, &TraceHeader::origin_unix_us).origin_unix_us};
  for (const TraceHeader& header : headers) merged.processes += header.processes;
  const std::vector<std::string> names = NamesOfRuns(run_folders);

  return WriteWhole(out_file, [&](std::ostream& out) {
    TraceWriter writer(out, merged);
    for (int run = 0, processes = 0; run < std::ssize(headers); processes += headers[run++].processes) {
      const TraceShift shift{names[run], headers[run].origin_unix_us - merged.origin_unix_us, processes, run,
                             std::ssize(headers)};
      EP_RETURN_IF_ERROR(ReadTraceEvents(run_folders[run] / kTraceFile, [&](nlohmann::ordered_json& event) {
        shift.Apply(event);
        writer.Append(std::string(kEventSeparator) + JsonLine(event));
      }));
    }
    writer.Close();
    return absl::OkStatus();
  });
}

}  // namespace eagerpipe
