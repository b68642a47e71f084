#include "runtime/train/monitoring.h"

#include <glog/logging.h>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/monitor/monitor.h"

namespace eagerpipe {

Monitoring::Monitoring(std::optional<std::string> file, Run& run, Console& console)
    : file_(std::move(file)), run_(run), console_(console), peers_(run.peers()) {}

Monitoring::~Monitoring() = default;

// Only rank 0 reads the file, so the others need not see it, and cannot see another version.
absl::Status Monitoring::Prepare() {
  if (!file_) return absl::OkStatus();
  const std::string& path = *file_;
  text_ = run_.is_first_rank() ? ReadTextFile(path) : "";
  std::error_code ignored;
  is_editable_ = run_.is_first_rank() && std::filesystem::is_regular_file(path, ignored);
  EP_RETURN_IF_ERROR(peers_.Agree(WithContext("--monitor", text_.status())));
  text_ = peers_.Gather(*text_, "while starting")[0];
  monitor_ = std::make_unique<monitor::Monitor>(run_.spec(), run_.layout(), peers_);
  return WithContext("--monitor " + path, monitor_->Read(*text_).status());
}

absl::Status Monitoring::Start(int64_t step) {
  const std::filesystem::path folder = run_.is_first_rank() ? run_.output().path() / "monitor" : "";
  // An earlier part of this run may have been watched, even if this one is not.
  {
    const Watchdog::Pause for_the_disk(peers_.watchdog());
    EP_RETURN_IF_ERROR(
        peers_.Agree(run_.is_first_rank() ? monitor::Records::Rewind(folder, step) : absl::OkStatus()));
  }
  if (!monitor_) return absl::OkStatus();
  EP_RETURN_IF_ERROR(monitor_->Start(run_.trainer(), run_.device(), folder, step + 1));
  EP_ASSIGN_OR_RETURN(monitor::Selection selection, monitor_->Read(*text_));
  console_.Print(absl::StrCat("Monitor: watching ", selection.Describe(), "\n\n"));
  return monitor_->Select(std::move(selection));
}

void Monitoring::BeforeStep(int64_t step) {
  if (monitor_) monitor_->BeforeStep(step);
}

absl::Status Monitoring::AfterStep(int64_t step, bool saves) {
  if (!monitor_) return absl::OkStatus();
  std::vector<std::string> lines;
  // A checkpoint must not get ahead of the rows: a resumed run would lack them.
  EP_RETURN_IF_ERROR(monitor_->AfterStep(step, /*waits_for_files=*/saves, lines));
  EP_RETURN_IF_ERROR(TakeEdit(step, lines));
  Print(lines);
  return absl::OkStatus();
}

// It compares the text, since a file's time may be too coarse to show an edit.
absl::Status Monitoring::TakeEdit(int64_t step, std::vector<std::string>& lines) {
  std::string accepted;
  if (const auto text = is_editable_ ? ReadTextFile(*file_) : text_; text != text_) {
    text_ = text;
    const absl::StatusOr<monitor::Selection> selection = text.ok() ? monitor_->Read(*text) : text.status();
    if (selection.ok() && selection->config().applies_as_edit) {
      accepted = *text;
    } else {
      lines.push_back(absl::StrFormat(
          "Monitor: keeping the old settings after an edit of %s: %s", *file_,
          selection.ok() ? "dynamic_on is false; make it true, or remove it" : selection.status().message()));
      VLOG(1) << "after step " << step << ": " << lines.back();
    }
  }
  accepted = peers_.Gather(accepted, absl::StrCat("after step ", step, ", in the monitor"))[0];
  if (accepted.empty()) return absl::OkStatus();
  EP_ASSIGN_OR_RETURN(monitor::Selection selection, monitor_->Read(accepted, step + 1));
  lines.push_back("Monitor: now watching " + selection.Describe());
  return monitor_->Select(std::move(selection));
}

absl::Status Monitoring::Finish() {
  std::vector<std::string> lines;
  if (monitor_) EP_RETURN_IF_ERROR(monitor_->Finish(lines));
  Print(lines);
  return absl::OkStatus();
}

void Monitoring::Print(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) console_.Print(line + "\n");
}

}  // namespace eagerpipe
