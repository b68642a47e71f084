#include "launch/start_up.h"

#include <glog/logging.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/device/status.h"
#include "launch/flag_parser.h"

namespace eagerpipe {
namespace {

absl::Status StartLogging(const Settings& settings, int rank) {
  FLAGS_v = settings.verbosity;
  FLAGS_logtostderr = !settings.log_dir;
  for (const absl::string_view entry :
       absl::StrSplit(settings.vmodule.value_or(""), ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> file_and_level = absl::StrSplit(entry, '=');
    int level = 0;
    if (!absl::SimpleAtoi(file_and_level.second, &level))
      return Invalid("--vmodule '%s': expected FILE=LEVEL", entry);
    google::SetVLOGLevel(file_and_level.first.c_str(), level);
  }
  if (settings.log_dir) {
    std::error_code error;
    std::filesystem::create_directories(*settings.log_dir, error);
    if (error) return Invalid("cannot make --log-dir %s: %s", *settings.log_dir, error.message());
    FLAGS_log_dir = *settings.log_dir;
    FLAGS_stderrthreshold = google::GLOG_WARNING;
  }
  static const std::string name = absl::StrCat("eagerpipe-rank", rank);  // glog keeps the pointer
  google::InitGoogleLogging(name.c_str());
  return absl::OkStatus();
}

absl::Status CheckSameSettings(Command command, const Settings& settings, Peers& peers) {
  const std::vector<std::string> texts = peers.Gather(FlagFileText(command, settings), "while starting");
  const std::vector<std::string> first = absl::StrSplit(texts[0], '\n');
  for (int rank = 1; rank < peers.size(); ++rank) {
    const std::vector<std::string> other = absl::StrSplit(texts[rank], '\n');
    const auto [mine, theirs] = std::ranges::mismatch(first, other);
    if (mine == first.end()) continue;
    return Invalid("all ranks need the same flags, but rank 0 has '%s' where rank %d has '%s'", *mine, rank,
                   *theirs);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StartUp(Command command, const absl::StatusOr<Settings>& settings, Peers& peers) {
  EP_RETURN_IF_ERROR(peers.Agree(settings.ok() ? StartLogging(*settings, peers.rank()) : settings.status()));
  return CheckSameSettings(command, *settings, peers);
}

}  // namespace eagerpipe
