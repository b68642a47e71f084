#include "runtime/checkpoint/base_model.h"

#include <xxhash.h>

#include "absl/strings/str_cat.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/manifest.h"

namespace eagerpipe {

BaseModel BaseModel::Of(const std::string& typed, const ModelSource& model, uint64_t seed) {
  std::error_code error;
  std::string folder = model.folder ? std::filesystem::canonical(*model.folder, error) : "";
  if (error) folder = *model.folder;  // a folder above it may be closed to this user
  return {model.hub_name.value_or(model.folder ? folder : typed), folder, seed, model.config.vocabulary};
}

ModelConfig BaseModel::ConfigOf(ModelConfig model) const {
  model.vocabulary = vocabulary;
  return model;
}

absl::StatusOr<std::optional<HfWeights>> BaseModel::Open(const ModelConfig& model) const {
  if (folder.empty()) return std::nullopt;
  if (!PathExists(folder)) {
    return Invalid(
        "the frozen weights are those of %s, and %s is gone; give --model, the place where they are now",
        name, folder);
  }
  return HfWeights::Open(folder, ConfigOf(model));
}

absl::StatusOr<std::string> BaseModel::FindFingerprint(const ModelConfig& model, Peers& peers) const {
  const std::string when = "while reading the base model";
  const Watchdog::Pause for_the_disk(peers.watchdog());
  const absl::StatusOr<std::optional<HfWeights>> weights = Open(model);
  EP_RETURN_IF_ERROR(peers.Agree(weights.status(), when));
  if (folder.empty()) return absl::StrFormat("seed %d, deviation %.9g", seed, model.init_stddev);
  // A sum, so that it depends on neither the files nor the ranks. A rank reads about the layers that it
  // loads.
  uint64_t mine = 0;
  for (const ParameterSpec& spec : ParameterTable(model)) {
    if (spec.trains || spec.alias_of || spec.layer * peers.size() / model.layers() != peers.rank()) continue;
    for (const HfPart& part : spec.parts) {
      const std::string text = absl::StrCat(part.name, " ", StoredChecksum(*(*weights)->Find(part.name)));
      mine += XXH3_64bits(text.data(), text.size());
    }
  }
  uint64_t sum = 0;
  for (const std::string& share : peers.Gather(absl::StrCat(mine), when)) sum += std::stoull(share);
  return ChecksumText(sum);
}

absl::Status BaseModel::CheckUnchanged(const ModelConfig& model, Peers& peers) const {
  BaseModel now = *this;
  EP_ASSIGN_OR_RETURN(now.fingerprint, FindFingerprint(model, peers));
  return CheckSameBase(*this, now);
}

absl::Status CheckSameBase(const BaseModel& saved, const BaseModel& now) {
  if (saved.fingerprint == now.fingerprint) return absl::OkStatus();
  const auto describe = [](const BaseModel& base) {
    return absl::StrCat(base.name, base.folder.empty() ? " (random, " : " (checksum ", base.fingerprint, ")");
  };
  return Invalid(
      "it was trained on another base model: the frozen weights were those of %s, and are now those of %s",
      describe(saved), describe(now));
}

}  // namespace eagerpipe
