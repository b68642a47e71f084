#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/save_folder.h"
#include "runtime/engine/trainer.h"

namespace eagerpipe {

// What one save took on this rank.
struct SaveReport {
  int64_t step = 0;
  double waited_ms = 0;  // training stood still for the save before it
  double copy_ms = 0;    // training stood still for the copy to the host
  double write_ms = 0;   // in the background: checksums, the file, and its flush to the disk
};

// Saves in the background. The state is copied to pinned host memory; then a thread on each rank writes one
// file; then a thread on rank 0 adds the manifest and finishes the folder. All calls are collective.
class CheckpointWriter {
 public:
  // Takes host memory for this rank's state. The references outlive the result.
  static absl::StatusOr<std::unique_ptr<CheckpointWriter>> Create(const SaveFolder& folder, int keep,
                                                                  const HfFiles& hf_files, Trainer& trainer,
                                                                  Device& device, Peers& peers);

  // Between steps. Waits for an earlier save first. The checksums of `manifest` are filled in here.
  // `metrics_file` is flushed to the disk with the checkpoint.
  absl::Status Start(Manifest manifest, std::filesystem::path metrics_file);

  // Moves a save on without waiting. After an error, that save is given up.
  absl::Status Poll();

  // Ranks keep hearing from each other, so the watchdog tells a slow disk from a stuck rank.
  absl::Status Wait();

  // Of the saves that have finished.
  const std::vector<SaveReport>& reports() const { return reports_; }

 private:
  enum class Phase : uint8_t { kIdle, kWritingState, kFinishing };

  CheckpointWriter(const SaveFolder& folder, int keep, const HfFiles& hf_files, Trainer& trainer,
                   Peers& peers);

  void CopyToHost();
  absl::Status WriteState();
  void GatherChecksums(TextByName& checksums);
  absl::Status WritePassedThrough();
  absl::Status FinishFolder(int keep);
  std::string When() const;

  const SaveFolder& folder_;
  int keep_;
  const HfFiles& hf_files_;
  Trainer& trainer_;
  Peers& peers_;
  std::vector<StateTensor> state_;
  Memory snapshot_;  // the tensors of `state_`, end to end
  std::vector<SaveReport> reports_;
  Phase phase_ = Phase::kIdle;
  int64_t step_ = 0;

  // The thread has these to itself while it runs.
  Manifest manifest_;
  std::filesystem::path metrics_file_;
  SaveReport report_;
  std::future<absl::Status> thread_;  // last, so that it ends before the rest is destroyed
};

}  // namespace eagerpipe
