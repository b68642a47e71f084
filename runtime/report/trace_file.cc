#include "runtime/report/trace_file.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

constexpr const char* kTraceClosing = "]}";

absl::Status NotOurTrace(const std::filesystem::path& path, int64_t line) {
  return Invalid(
      "%s:%d is not as eagerpipe wrote it; the file was cut short or edited, so trace the run again",
      path.string(), line);
}

}  // namespace

TraceWriter::TraceWriter(std::ostream& out, const TraceHeader& header) : out_(out) {
  out_ << absl::StrFormat(R"({"otherData":{"origin_unix_us":%d,"processes":%d},"traceEvents":[)",
                          header.origin_unix_us, header.processes);
}

void TraceWriter::Append(std::string_view events) {
  if (!events.empty()) out_ << events.substr(std::exchange(empty_, false) ? 1 : 0);
}

void TraceWriter::Close() { out_ << '\n' << kTraceClosing << '\n'; }

absl::StatusOr<TraceHeader> ReadTraceHeader(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return Invalid("cannot read %s: %s", path.string(), std::strerror(errno));
  std::string line;
  std::getline(file, line);
  try {
    const nlohmann::json data = nlohmann::json::parse(line + kTraceClosing).at("otherData");
    return TraceHeader{data.at("origin_unix_us").get<int64_t>(), data.at("processes").get<int>()};
  } catch (const nlohmann::json::exception&) {
    return NotOurTrace(path, 1);
  }
}

absl::Status ReadTraceEvents(const std::filesystem::path& path,
                             const std::function<void(nlohmann::ordered_json&)>& visit) {
  std::ifstream file(path, std::ios::binary);
  std::string line;
  int64_t number = 2;
  for (std::getline(file, line); std::getline(file, line); ++number) {
    const absl::string_view text = absl::StripSuffix(absl::StripAsciiWhitespace(line), ",");
    if (text == kTraceClosing) return absl::OkStatus();
    try {
      auto event = nlohmann::ordered_json::parse(text.begin(), text.end());
      visit(event);
    } catch (const nlohmann::json::exception&) {
      break;
    }
  }
  return NotOurTrace(path, number);
}

}  // namespace eagerpipe
