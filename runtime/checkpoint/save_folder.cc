#include "runtime/checkpoint/save_folder.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/shared_folder.h"

namespace eagerpipe {
namespace {

constexpr const char *kStepPrefix = "step-", *kPartialSuffix = ".partial", *kDamagedSuffix = ".damaged";

bool IsStepName(absl::string_view name) {
  return absl::ConsumePrefix(&name, kStepPrefix) && name.size() >= 8 &&
         std::ranges::all_of(name, absl::ascii_isdigit);
}

}  // namespace

absl::StatusOr<CheckpointNames> ListCheckpoints(const std::filesystem::path& folder) {
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  CheckpointNames found;
  for (const std::string& name : names) {
    if (IsStepName(absl::StripSuffix(name, kPartialSuffix)))
      (IsStepName(name) ? found.finished : found.partial).push_back(name);
  }
  std::ranges::sort(found.finished, std::greater(),
                    [](const std::string& name) { return std::pair(name.size(), name); });
  return found;
}

absl::StatusOr<SaveFolder> SaveFolder::Claim(const std::filesystem::path& path, Seconds patience,
                                             Peers& peers) {
  SaveFolder folder;
  folder.path_ = path;
  EP_RETURN_IF_ERROR(CheckSharedFolder(path, peers));
  EP_RETURN_IF_ERROR(peers.Agree(peers.rank() == 0 ? folder.Lock(patience) : absl::OkStatus()));
  return folder;
}

absl::Status SaveFolder::Lock(Seconds patience) {
  EP_ASSIGN_OR_RETURN(lock_, LockFile(path_ / ".lock", patience));
  if (!lock_) return Invalid("another run is saving to %s; stop it, or give another folder", path_.string());
  return SyncPath(path_ / "..");  // the folder itself may be new
}

std::filesystem::path SaveFolder::Finished(int64_t step) const {
  return path_ / absl::StrFormat("%s%08d", kStepPrefix, step);
}

std::filesystem::path SaveFolder::Partial(int64_t step) const { return Finished(step) += kPartialSuffix; }

absl::Status SaveFolder::Tidy(const std::vector<std::filesystem::path>& damaged) const {
  EP_ASSIGN_OR_RETURN(const CheckpointNames names, ListCheckpoints(path_));
  for (const std::string& name : names.partial) EP_RETURN_IF_ERROR(RemoveAll(path_ / name));
  for (const std::filesystem::path& folder : damaged) {
    const std::string aside = folder.string() + kDamagedSuffix;
    EP_RETURN_IF_ERROR(RemoveAll(aside));
    EP_RETURN_IF_ERROR(RenameDurably(folder, aside));
  }
  return absl::OkStatus();
}

absl::Status SaveFolder::Finish(int64_t step, int keep) const {
  EP_RETURN_IF_ERROR(SyncPath(Partial(step)));
  EP_RETURN_IF_ERROR(RenameDurably(Partial(step), Finished(step)));
  EP_ASSIGN_OR_RETURN(const CheckpointNames names, ListCheckpoints(path_));
  for (size_t index = keep; index < names.finished.size(); ++index) {
    // Renamed first, so that a kill cannot leave half a checkpoint under a finished one's name.
    const std::filesystem::path leaving = path_ / (names.finished[index] + kPartialSuffix);
    EP_RETURN_IF_ERROR(RenameDurably(path_ / names.finished[index], leaving));
    EP_RETURN_IF_ERROR(RemoveAll(leaving));
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
