#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <ostream>
#include <string_view>

#include "absl/status/statusor.h"

// A trace in Chrome's JSON format, laid out so that it can be written and read without holding it: a line
// that opens it, then a line for each event.
namespace eagerpipe {

inline constexpr const char* kTraceFile = "trace.json";

struct TraceHeader {
  int64_t origin_unix_us = 0;  // the wall-clock time of timestamp 0
  int processes = 0;           // their ids are 1 to this
};

// What stands before each event's object.
inline constexpr std::string_view kEventSeparator = ",\n";

class TraceWriter {
 public:
  // `out` outlives this.
  TraceWriter(std::ostream& out, const TraceHeader& header);

  // Any number of events, each after `kEventSeparator`.
  void Append(std::string_view events);
  void Close();

 private:
  std::ostream& out_;
  bool empty_ = true;
};

absl::StatusOr<TraceHeader> ReadTraceHeader(const std::filesystem::path& path);

// `visit` may throw nlohmann's exceptions, which become errors that name the line.
absl::Status ReadTraceEvents(const std::filesystem::path& path,
                             const std::function<void(nlohmann::ordered_json&)>& visit);

}  // namespace eagerpipe
