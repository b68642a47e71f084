#include "runtime/monitor/records.h"

#include <glog/logging.h>

#include "runtime/base/status.h"
#include "runtime/monitor/curves.h"
#include "runtime/monitor/line_files.h"

namespace eagerpipe::monitor {

absl::Status Records::Rewind(const std::filesystem::path& folder, int64_t step) {
  EP_RETURN_IF_ERROR(Tables::Rewind(folder, step));
  return AlertLog::Rewind(folder, step);
}

absl::Status Records::Add(int64_t step, StepReadings parts, const Config& config,
                          std::vector<std::string>& lines) {
  const size_t part_count = parts.summaries.size();
  StepReadings readings = Merge(std::move(parts));
  VLOG(2) << "step " << step << ": merged " << part_count << " readings into " << readings.summaries.size();
  absl::Status status =
      alert_log_.Add(step, scanner_.Scan(readings.summaries, config), config.alerts.dump, lines);
  std::erase_if(readings.summaries, [](const Reading& reading) { return !reading.is_asked_for; });
  status.Update(WaitForFiles());
  if (!readings.summaries.empty())
    writing_ = std::async(std::launch::async, &Records::Write, this, step, std::move(readings), config);
  return status;
}

absl::Status Records::Write(int64_t step, const StepReadings& readings, const Config& config) {
  if (config.csv) EP_RETURN_IF_ERROR(tables_.Add(step, readings.summaries, config));
  if (!config.tensorboard) return absl::OkStatus();
  if (!events_) {
    EP_ASSIGN_OR_RETURN(events_, EventFile::Create(folder_, first_step_));
  }
  AddCurves(*events_, step, readings, config, labels_);
  return events_->Flush();
}

absl::Status Records::ListNames() const {
  return WriteText(folder_ / "module_struct.json", labels_.catalogue.Listing(), std::ios::trunc);
}

absl::Status Records::WaitForFiles() { return writing_.valid() ? writing_.get() : absl::OkStatus(); }

}  // namespace eagerpipe::monitor
