#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "runtime/base/files.h"

// A folder of checkpoints. One is written as step-N.partial and is finished by its renaming to step-N.
namespace eagerpipe {

struct CheckpointNames {
  std::vector<std::string> finished;  // newest first
  std::vector<std::string> partial;
};

// None if the folder is missing.
absl::StatusOr<CheckpointNames> ListCheckpoints(const std::filesystem::path& folder);

// The folder that a run saves to, which no other run can claim while this lives. Only rank 0 changes it.
class SaveFolder {
 public:
  // Collective. Waits up to `patience` for another run's ranks to end.
  static absl::StatusOr<SaveFolder> Claim(const std::filesystem::path& path, Seconds patience, Peers& peers);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path Finished(int64_t step) const;
  std::filesystem::path Partial(int64_t step) const;

  // Removes what interrupted saves left, and renames the `damaged` checkpoints to step-N.damaged.
  absl::Status Tidy(const std::vector<std::filesystem::path>& damaged) const;

  // Makes a fully written checkpoint count, and only then removes all but the newest `keep`.
  absl::Status Finish(int64_t step, int keep) const;

 private:
  absl::Status Lock(Seconds patience);

  std::filesystem::path path_;
  std::optional<OutputFile> lock_;
};

}  // namespace eagerpipe
