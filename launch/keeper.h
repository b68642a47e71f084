#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/resume.h"
#include "launch/run.h"
#include "launch/stop_request.h"
#include "runtime/checkpoint/hf_export.h"
#include "runtime/checkpoint/writer.h"

namespace eagerpipe {

// Keeps a training run from being lost: --load, --save and --export. Calls are collective, and come in the
// order below. Those that a run's flags do not ask for do nothing.
class Keeper {
 public:
  // The references outlive this.
  Keeper(const Settings& settings, Run& run, Peers& peers) : settings_(settings), run_(run), peers_(peers) {}

  // Prepares the run, and refuses now whatever would fail or be overwritten later.
  absl::Status Prepare();

  // Starts the run, from the checkpoint if there is one.
  absl::StatusOr<Progress> Start();

  // Once a step. Moves a save on, and gives the reason if the run is asked to stop.
  absl::StatusOr<std::optional<std::string>> Poll(int64_t step);

  // Between steps. Returns once the state is on the host. A step is saved only once.
  absl::Status Save(const Progress& progress);
  absl::Status WaitForSave();

  // The saves that have finished.
  std::span<const SaveReport> saves() const {
    return writer_ ? writer_->reports() : std::span<const SaveReport>();
  }
  std::string CheckpointOf(int64_t step) const { return folder_->Finished(step); }

  absl::Status Export(int64_t step);

 private:
  absl::Status CheckFlags() const;
  absl::Status CheckFinetuneHasWeights() const;
  absl::Status ClaimSaveFolder();
  absl::StatusOr<HfFiles> ChooseHfFiles() const;
  absl::Status WithWayBack(const absl::Status& failed_save) const;

  const Settings& settings_;
  Run& run_;
  Peers& peers_;
  std::optional<StopRequest> stop_request_;
  std::optional<SaveFolder> folder_;
  bool in_place_ = false;  // --load is --save
  Resume resume_;
  HfExport export_;  // also has the run's name, and the files that checkpoints carry
  std::optional<int64_t> saved_step_;
  std::unique_ptr<CheckpointWriter> writer_;
};

}  // namespace eagerpipe
