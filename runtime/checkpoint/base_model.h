#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "models/families/hf_config.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {

// Where the frozen weights of a run come from. Its checkpoints hold this in their place.
struct BaseModel {
  std::string name;    // a hub name, `folder`, or what gave the shape
  std::string folder;  // absolute; empty for random weights
  uint64_t seed = 0;   // of those
  int vocabulary = 0;  // before any tokens were added
  std::string fingerprint;

  // `typed` is what `FindModel` was given. The fingerprint is left empty.
  static BaseModel Of(const std::string& typed, const ModelSource& model, uint64_t seed);

  // `model`, with the vocabulary that the folder has.
  ModelConfig ConfigOf(ModelConfig model) const;

  // Nothing for random weights.
  absl::StatusOr<std::optional<HfWeights>> Open(const ModelConfig& model) const;

  // Collective. Of the weights that `model` freezes, as they are now. The ranks share the reading.
  absl::StatusOr<std::string> FindFingerprint(const ModelConfig& model, Peers& peers) const;
  absl::Status CheckUnchanged(const ModelConfig& model, Peers& peers) const;
};

// `saved` is a checkpoint's.
absl::Status CheckSameBase(const BaseModel& saved, const BaseModel& now);

}  // namespace eagerpipe
