#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/stopwatch.h"
#include "runtime/checkpoint/hf_export.h"
#include "runtime/checkpoint/save_folder.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/train/console.h"
#include "runtime/train/resume.h"
#include "runtime/train/run.h"

namespace eagerpipe {

struct CheckpointOptions {
  int keep = 2;  // of the newest checkpoints
  std::optional<std::string> export_dir, adapter_dir, export_dtype;
  bool takes_steps = true;  // see `ChooseHfFiles`
  TextByName flags;         // for the manifest

  bool exports() const { return export_dir || adapter_dir; }
};

// Saves a run's checkpoints and exports its final weights; the training loop decides when. Calls that return
// a status are collective, and come in the order below. Without a folder for them they do nothing.
class Checkpointer {
 public:
  // `resume` and `run` outlive this.
  Checkpointer(CheckpointOptions options, std::optional<SaveFolder> folder, const Resume& resume, Run& run)
      : options_(std::move(options)),
        folder_(std::move(folder)),
        resume_(resume),
        run_(run),
        peers_(run.peers()) {}

  // Once the run is laid out. Gathers the model's files, and refuses an export that would fail or overwrite
  // something.
  absl::Status Prepare(Console& console);

  // Once the trainer has its state. Tidies the folder, and pins host memory for a copy of that state.
  absl::Status Start();

  // Once a step. Moves a save on.
  absl::Status Poll();

  // Between steps. Returns once the state is on the host. A step is saved only once.
  absl::Status Save(const Progress& progress, const LearningRate& rate);
  absl::Status WaitForSave();

  absl::Status Export(int64_t step, Console& console);

  const std::optional<SaveFolder>& folder() const { return folder_; }

  // Which run this is, and which it continues, for the output folder.
  Lineage lineage() const;

  // Or since `Start`, before the first.
  double MinutesSinceSave() const { return since_save_.Milliseconds() / 60e3; }

  // The saves that have finished.
  std::span<const SaveReport> saves() const {
    return writer_ ? writer_->reports() : std::span<const SaveReport>();
  }

 private:
  Launches LaunchesUpTo(int64_t step) const;
  std::string PrecisionAt(int64_t step) const;
  std::vector<HfExport> ExportsAt(int64_t step) const;
  absl::Status WithResumeHint(const absl::Status& failed_save) const;

  CheckpointOptions options_;
  std::optional<SaveFolder> folder_;
  const Resume& resume_;
  Run& run_;
  Peers& peers_;
  std::string launch_, run_name_;  // see `Manifest`
  HfFiles hf_files_;
  std::optional<int64_t> saved_step_;
  Stopwatch since_save_;
  std::unique_ptr<CheckpointWriter> writer_;
};

}  // namespace eagerpipe
