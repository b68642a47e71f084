#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "runtime/checkpoint/checkpoint.h"

namespace eagerpipe {

// Finds the newest checkpoint that is good on every rank. All calls are collective.
class CheckpointSearch {
 public:
  // `path` is a folder of checkpoints, or one of them. `peers` outlives the result.
  static absl::StatusOr<CheckpointSearch> Start(const std::filesystem::path& path, Peers& peers);

  // Whether there is no finished checkpoint, good or damaged.
  bool empty() const { return candidates_.empty(); }

  // Calls `use` on the newest checkpoint not yet found damaged, and goes back one whenever a rank gets a
  // DataLoss error. It fails if none is left. However slow the disk is, the watchdog stays quiet.
  absl::Status UseNewest(const std::function<absl::Status(const Checkpoint&)>& use);

  const std::vector<std::filesystem::path>& damaged() const { return damaged_; }

  // A line for each checkpoint that was passed over, with the reason.
  const std::string& skipped() const { return skipped_; }

 private:
  Peers* peers_ = nullptr;
  std::filesystem::path path_;
  std::vector<std::filesystem::path> candidates_, damaged_;  // newest first
  std::string skipped_;
};

}  // namespace eagerpipe
