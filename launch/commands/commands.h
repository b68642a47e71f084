#pragma once

#include "absl/status/status.h"
#include "comm/peers.h"
#include "launch/flags/settings.h"

// Each returns the same status on every rank.
namespace eagerpipe {

// A Cancelled status means "saved, unfinished".
absl::Status TrainCommand(const Settings& settings, Peers& peers);
absl::Status EvalCommand(const Settings& given, Peers& peers);
absl::Status BenchCommand(const Settings& settings, Peers& peers);
absl::Status PlanCommand(const Settings& settings, Peers& peers);
absl::Status ExportCommand(const Settings& settings, Peers& peers);
absl::Status ReportCommand(const Settings& settings, Peers& peers);
absl::Status CheckCommand(const Settings& settings, Peers& peers);

}  // namespace eagerpipe
