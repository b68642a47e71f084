#include "launch/process/start_up.h"

#include <glog/logging.h>

#include <cstdio>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launch/process/same_run.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

absl::Status SetVerbosity(const Settings& settings) {
  if (settings.verbosity > 0) FLAGS_v = settings.verbosity;
  for (const absl::string_view entry :
       absl::StrSplit(settings.vmodule.value_or(""), ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> file_and_level = absl::StrSplit(entry, '=');
    int level = 0;
    if (!absl::SimpleAtoi(file_and_level.second, &level))
      return Invalid("--vmodule '%s': expected FILE=LEVEL", entry);
    google::SetVLOGLevel(file_and_level.first.c_str(), level);
  }
  return absl::OkStatus();
}

absl::Status StartLogging(const Settings& settings, int rank) {
  EP_RETURN_IF_ERROR(SetVerbosity(settings));
  FLAGS_logtostderr = !settings.log_dir;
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

absl::Status JoinLogging(const Settings& settings) {
  if (settings.log_dir)
    return Invalid("--log-dir is not for the library, whose program owns glog; set glog's FLAGS_log_dir");
  return SetVerbosity(settings);
}

}  // namespace

absl::Status StartUp(Command command, const absl::StatusOr<Settings>& settings, Peers& peers, Glog glog) {
  EP_RETURN_IF_ERROR(CheckSameBuild(peers));
  EP_RETURN_IF_ERROR(peers.Agree(!settings.ok()        ? settings.status()
                                 : glog == Glog::kOurs ? StartLogging(*settings, peers.rank())
                                                       : JoinLogging(*settings)));
  EP_RETURN_IF_ERROR(CheckSameSettings(command, *settings, peers));
  if (peers.rank() == 0) {
    std::FILE* stream = command == kPlan || settings->json ? stderr : stdout;  // their output is the answer
    std::fputs(settings->notice.c_str(), stream);
    std::fflush(stream);
  }
  return (command & (kTrain | kBench | kEval)) != 0 ? CheckSameFiles(command, *settings, peers)
                                                    : absl::OkStatus();
}

}  // namespace eagerpipe
