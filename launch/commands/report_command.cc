#include <algorithm>

#include "launch/commands/commands.h"
#include "launch/console/console.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/report/output_folder.h"
#include "runtime/report/report.h"

namespace eagerpipe {
namespace {

bool HasNoSteps(const std::filesystem::path& folder) {
  return PathExists(folder / "summary.json") && !PathExists(folder / kMetricsFile) &&
         !PathExists(folder / kProfileFile);
}

absl::Status ReportOnFolders(const Settings& settings) {
  if (settings.folders.empty())
    return Invalid("report needs the --output-dir of a run, as in: eagerpipe report runs/*");
  const std::string out =
      settings.output_dir.value_or(settings.folders.size() == 1 ? settings.folders[0] : ".");
  std::vector<std::filesystem::path> folders(settings.folders.begin(), settings.folders.end());
  // runs/* also takes in those of eval.
  if (!std::ranges::all_of(folders, HasNoSteps)) std::erase_if(folders, HasNoSteps);
  EP_ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> written, WriteReport(folders, out));
  for (const std::filesystem::path& file : written) Print("Wrote " + file.string() + "\n");
  return absl::OkStatus();
}

}  // namespace

absl::Status ReportCommand(const Settings& settings, Peers& peers) {
  return peers.Agree(peers.rank() == 0 ? ReportOnFolders(settings) : absl::OkStatus());
}

}  // namespace eagerpipe
