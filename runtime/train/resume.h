#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/search.h"
#include "runtime/train/run.h"

namespace eagerpipe {

// As the flags of the same names give them. At most one of the last two is set.
struct ResumeOptions {
  std::optional<std::string> load, save;
  bool finetune = false, reset_data = false;
};

// What a checkpoint says of the model.
struct SavedModel {
  ModelSource source;                                     // stands in for a missing --model
  int first_vocabulary = 0;                               // see `Manifest`
  bool may_grow = false;                                  // the run starts a new phase
  std::optional<std::filesystem::path> tokenizer_folder;  // what the data must fit, in place of --model's
  std::optional<BaseModel> base;
};

// What --load gives a run: the newest checkpoint in --save if that holds a run which began from --load, or
// else the newest in --load. All calls are collective.
class Resume {
 public:
  // Finds the checkpoint without reading its tensors. `peers` outlives the result.
  static absl::StatusOr<Resume> Find(const ResumeOptions& options, Peers& peers);

  bool found() const { return manifest_.has_value(); }

  // Whether the run goes on from the checkpoint's step, and does not just take its weights.
  bool continues() const { return found() && !weights_only_; }

  // Whether it is the checkpoint's own run that goes on, in its folder.
  bool in_place() const { return found() && in_place_; }
  bool resets_data() const { return resets_data_; }
  Progress start() const;
  const Origin& origin() const { return origin_; }

  // These need `found()`.
  const Manifest& manifest() const { return *manifest_; }
  const HfFiles& hf_files() const { return hf_files_; }

  std::optional<SavedModel> model() const;

  // Refuses another model or other data, unless a new phase starts.
  absl::Status CheckFits(const Run& run) const;

  // Fills the trainer's state. It goes back to an older checkpoint if a tensor is damaged.
  absl::Status Restore(Run& run);

  // What was skipped, what was loaded, and what has changed since. `flags` are as a manifest records them.
  std::string Report(const Run& run, const TextByName& flags) const;

  // The checkpoints in --save that were skipped.
  std::vector<std::filesystem::path> damaged() const;

 private:
  absl::Status Search(const std::string& path, Peers& peers);
  absl::Status ContinueInPlace();
  absl::Status ContinuePhase(Peers& peers);
  bool starts_phase() const { return weights_only_ || resets_data_; }
  void Take(const Checkpoint& checkpoint);
  absl::Status Upload(const Checkpoint& checkpoint, Run& run) const;

  ResumeOptions options_;
  bool in_place_ = false;      // the checkpoint is one of --save
  bool loads_itself_ = false;  // --load is --save
  bool weights_only_ = false, resets_data_ = false;
  Origin origin_;
  std::optional<CheckpointSearch> search_;
  std::filesystem::path folder_;
  std::optional<Manifest> manifest_;
  HfFiles hf_files_;
  double load_ms_ = 0;
};

}  // namespace eagerpipe
