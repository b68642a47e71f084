#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "launch/run.h"
#include "runtime/checkpoint/search.h"

namespace eagerpipe {

// The flags that a checkpoint records, so that a change can be reported.
TextByName RecordedSettings(const Settings& settings);

// What --load gives a run. All calls are collective.
class Resume {
 public:
  // Finds the checkpoint without reading its tensors. `in_place` if --load is also --save, and so may be
  // empty. `settings` and `peers` outlive the result.
  static absl::StatusOr<Resume> Find(const Settings& settings, bool in_place, Peers& peers);

  bool found() const { return manifest_.has_value(); }

  // Whether the run goes on from the checkpoint's step, and does not just take its weights.
  bool continues() const { return found() && !weights_only_; }

  // These need `found()`.
  const Manifest& manifest() const { return *manifest_; }
  const HfFiles& hf_files() const { return hf_files_; }

  std::optional<ModelSource> model() const;

  // Refuses another model or other data, unless only the weights are taken.
  absl::Status CheckFits(const Run& run) const;

  // Fills the trainer's state. It goes back to an older checkpoint if a tensor is damaged.
  absl::Status Restore(Run& run);

  // What was skipped, what was loaded, and what has changed since.
  std::string Report(const Run& run) const;

  std::vector<std::filesystem::path> damaged() const;

 private:
  void Take(const Checkpoint& checkpoint);
  absl::Status Upload(const Checkpoint& checkpoint, Run& run) const;

  const Settings* settings_ = nullptr;
  bool weights_only_ = false;
  std::optional<CheckpointSearch> search_;
  std::filesystem::path folder_;
  std::optional<Manifest> manifest_;
  HfFiles hf_files_;
  double load_ms_ = 0;
};

}  // namespace eagerpipe
