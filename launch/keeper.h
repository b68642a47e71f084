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
  // What the world outside asks of a run. It is the same on all ranks.
  struct Requests {
    std::optional<std::string> stop_reason;
    bool save = false;  // the time between saves is up
  };

  // The references outlive this.
  Keeper(Settings& settings, Run& run, Peers& peers) : settings_(settings), run_(run), peers_(peers) {}

  // Prepares the run, and refuses now whatever would fail or be overwritten later. A run that continues gets
  // flags from its checkpoint; see `InheritFlags`.
  absl::Status Prepare();
  absl::Status CheckEnding(int64_t last_step);
  const Resume& resume() const { return resume_; }

  // Starts the run, from the checkpoint if there is one. That may be an older one than `Prepare` found.
  absl::Status Start();

  // Once a step. Moves a save on.
  absl::StatusOr<Requests> Poll(int64_t step);

  // Between steps. Returns once the state is on the host. A step is saved only once.
  absl::Status Save(const Progress& progress, const LearningRate& rate);
  absl::Status WaitForSave();

  // The saves that have finished.
  std::span<const SaveReport> saves() const {
    return writer_ ? writer_->reports() : std::span<const SaveReport>();
  }
  std::string CheckpointOf(int64_t step) const { return folder_->Finished(step); }

  absl::Status Export(int64_t step);

 private:
  absl::Status CheckFlags() const;
  absl::Status CheckPhaseHasWeights() const;
  absl::Status ClaimSaveFolder();
  std::optional<double> MinutesBetweenSaves() const;
  std::string HowToStop() const;
  Launches LaunchesUpTo(int64_t step) const;
  std::string PrecisionAt(int64_t step) const;
  HfExport ExportAt(int64_t step) const;
  absl::Status WithWayBack(const absl::Status& failed_save) const;

  Settings& settings_;
  Run& run_;
  Peers& peers_;
  std::optional<StopRequest> stop_request_;
  std::optional<SaveFolder> folder_;
  Resume resume_;
  std::string launch_, run_name_;  // see `Manifest`
  HfFiles hf_files_;
  std::optional<int64_t> saved_step_;
  Stopwatch since_save_;
  std::unique_ptr<CheckpointWriter> writer_;
};

}  // namespace eagerpipe
