#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "absl/status/statusor.h"

namespace eagerpipe {

inline constexpr const char* kMergedTraceFile = "merged-trace.json";

// Writes a run's profile.json, which holds all that the report shows but the curves, and its report.
// `started` is on this host's steady clock. A case is one schedule with overlap on or off: its label,
// step_ms, tokens_per_s and ranks, and a `StepJson`.
absl::Status WriteProfileAndReport(const std::filesystem::path& folder, double started,
                                   const nlohmann::ordered_json& settings,
                                   const nlohmann::ordered_json& cases);

// Writes report.html into `out_folder`, from the records of some runs, which may be unfinished. If any
// overlapped in time, it also merges their traces there. Returns the files that it wrote.
absl::StatusOr<std::vector<std::filesystem::path>> WriteReport(
    const std::vector<std::filesystem::path>& run_folders, const std::filesystem::path& out_folder);

}  // namespace eagerpipe
