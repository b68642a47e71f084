#include "runtime/checkpoint/search.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/save_folder.h"

namespace eagerpipe {

absl::StatusOr<CheckpointSearch> CheckpointSearch::Start(const std::filesystem::path& path, Peers& peers) {
  absl::StatusOr<CheckpointNames> names = ListCheckpoints(path);
  EP_RETURN_IF_ERROR(peers.Agree(names.status()));
  if (std::error_code ignored; std::filesystem::exists(path / kManifestFile, ignored))
    names->finished = {"."};
  const auto as_first_rank_sees = [&](const std::vector<std::string>& mine) -> std::vector<std::string> {
    return absl::StrSplit(peers.Gather(absl::StrJoin(mine, "/"), "while starting")[0], '/',
                          absl::SkipEmpty());
  };

  CheckpointSearch search;
  search.peers_ = &peers;
  search.path_ = path;
  for (const std::string& name : as_first_rank_sees(names->finished))
    search.candidates_.push_back(name == "." ? path : path / name);
  for (const std::string& name : as_first_rank_sees(names->partial))
    absl::StrAppend(&search.skipped_, "Skipped ", (path / name).string(), ": it is incomplete\n");
  return search;
}

absl::Status CheckpointSearch::UseNewest(const std::function<absl::Status(const Checkpoint&)>& use) {
  const Watchdog::Pause pause(peers_->watchdog());
  const std::string when = "while reading a checkpoint";
  while (damaged_.size() < candidates_.size()) {
    const std::filesystem::path& folder = candidates_[damaged_.size()];
    const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(folder);
    absl::Status status = peers_->Agree(checkpoint.status(), when);
    if (status.ok()) status = peers_->Agree(use(*checkpoint), when);
    if (!absl::IsDataLoss(status)) return status;
    damaged_.push_back(folder);
    absl::StrAppend(&skipped_, "Skipped ", folder.string(), ", which is damaged: ", status.message(), "\n");
  }
  return Invalid(
      "--load %s holds no good checkpoint; give a folder that --save wrote, or start afresh in a new one%s",
      path_.string(), absl::StripSuffix("\n" + skipped_, "\n"));
}

}  // namespace eagerpipe
