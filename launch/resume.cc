#include "launch/resume.h"

#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/device/status.h"
#include "launch/flag_table.h"
#include "runtime/profile/stopwatch.h"

namespace eagerpipe {
namespace {

// As in "lr was 0.1 and is 0.2, seed was ...".
std::string Differences(const TextByName& saved, const TextByName& now) {
  TextByName all = saved;
  all.insert(now.begin(), now.end());
  std::vector<std::string> changes;
  for (const auto& [key, value] : all) {
    const auto in = [&key = key](const TextByName& side) {
      return side.contains(key) ? side.at(key) : "not set";
    };
    if (in(saved) != in(now))
      changes.push_back(absl::StrFormat("%s was %s and is %s", key, in(saved), in(now)));
  }
  return absl::StrJoin(changes, "; ");
}

TextByName KeysAndValues(const std::string& words) {
  TextByName values;
  for (const absl::string_view word : absl::StrSplit(words, ' ', absl::SkipEmpty()))
    values.insert(std::pair<std::string, std::string>(absl::StrSplit(word, absl::MaxSplits('=', 1))));
  return values;
}

std::string ModelDifferences(const ModelConfig& saved, const ModelConfig& now) {
  return Differences(KeysAndValues(Serialize(saved)), KeysAndValues(Serialize(now)));
}

bool HaveSameTensors(const ModelConfig& first, const ModelConfig& second) {
  const auto key = [](const ParameterSpec& spec) {
    return std::tie(spec.name, spec.rows, spec.cols, spec.is_tied_copy);
  };
  return first.head_dim == second.head_dim &&
         std::ranges::equal(ParameterTable(first), ParameterTable(second), {}, key, key);
}

}  // namespace

TextByName RecordedSettings(const Settings& settings) {
  const std::set<std::string> places = {"load", "save", "export", "output-dir", "log-dir"};
  TextByName values;
  for (const Flag* flag : FlagsOf(kTrain)) {
    const std::optional<FlagValue> value = flag->Get(settings);
    if (value && !places.contains(flag->name)) values[absl::StrCat("--", flag->name)] = ToString(*value);
  }
  return values;
}

absl::StatusOr<Resume> Resume::Find(const Settings& settings, bool in_place, Peers& peers) {
  Resume resume;
  resume.settings_ = &settings;
  if (!settings.load) return resume;
  EP_ASSIGN_OR_RETURN(resume.search_, CheckpointSearch::Start(*settings.load, peers));
  if (in_place && resume.search_->empty()) return resume;
  EP_RETURN_IF_ERROR(resume.search_->UseNewest([&](const Checkpoint& checkpoint) {
    resume.Take(checkpoint);
    return absl::OkStatus();
  }));
  // A job script that began with --finetune says it every time, and must not go back to step 1.
  resume.weights_only_ = settings.finetune && !in_place;
  if (settings.finetune && in_place && resume.manifest_->settings["--finetune"] != "true") {
    return Invalid(
        "--finetune starts a new run, which would replace the checkpoints in %s; give it another --save",
        *settings.save);
  }
  return resume;
}

void Resume::Take(const Checkpoint& checkpoint) {
  folder_ = checkpoint.folder();
  manifest_ = checkpoint.manifest();
  hf_files_ = checkpoint.hf_files();
}

std::optional<ModelSource> Resume::model() const {
  if (!found()) return std::nullopt;
  ModelSource source{.config = manifest_->model};
  if (!hf_files_.dtypes.empty()) source.folder = folder_ / kModelFolder;  // the data must fit its tokenizer
  return source;
}

absl::Status Resume::CheckFits(const Run& run) const {
  if (!found()) return absl::OkStatus();
  const std::string model_changes = ModelDifferences(manifest_->model, run.spec().model);
  if (!model_changes.empty() && !(weights_only_ && HaveSameTensors(manifest_->model, run.spec().model))) {
    return Invalid(
        "%s is of another model: %s. Leave out --model to take the checkpoint's; --finetune with another "
        "--save "
        "allows changes that keep every tensor's shape",
        folder_.string(), model_changes);
  }
  const std::string data_changes =
      Differences(KeysAndValues(manifest_->data), KeysAndValues(run.dataset().Fingerprint()));
  if (weights_only_ || data_changes.empty()) return absl::OkStatus();
  return Invalid(
      "%s was trained on other data, so its position means nothing here: %s. Give the same data, or take the "
      "weights alone with --finetune and another --save",
      folder_.string(), data_changes);
}

absl::Status Resume::Upload(const Checkpoint& checkpoint, Run& run) const {
  // Decided alike on all ranks, since working out scales takes them all.
  const bool has_scales = !weights_only_ && run.spec().fp8 && checkpoint.HasScales(run.spec().grid());
  Trainer& trainer = run.trainer();
  for (const StateTensor& part : trainer.State()) {
    const bool is_wanted = part.kind == StateTensor::Kind::kScales
                               ? has_scales
                               : part.kind == StateTensor::Kind::kMaster || !weights_only_;
    if (is_wanted) EP_RETURN_IF_ERROR(checkpoint.Upload(part, trainer.host_copier()));
  }
  trainer.StateWasLoaded(weights_only_ ? 0 : checkpoint.manifest().progress.updates, has_scales);
  trainer.stream().Synchronize();
  return absl::OkStatus();
}

absl::Status Resume::Restore(Run& run) {
  if (!found()) return absl::OkStatus();
  const Stopwatch stopwatch;
  const auto load = [&](const Checkpoint& checkpoint) {
    Take(checkpoint);
    EP_RETURN_IF_ERROR(CheckFits(run));
    return Upload(checkpoint, run);
  };
  EP_RETURN_IF_ERROR(search_->UseNewest(load));
  load_ms_ = stopwatch.Milliseconds();
  return absl::OkStatus();
}

std::string Resume::Report(const Run& run) const {
  if (!search_) return "";
  std::string text = search_->skipped();
  if (!found()) return text + *settings_->load + " has no checkpoint yet, so the run starts at step 1\n";
  absl::StrAppendFormat(&text, "%s %s, read in %.2f s\n",
                        weights_only_
                            ? "Took the weights of"
                            : absl::StrCat("Resumed after step ", manifest_->progress.step, " from"),
                        folder_.string(), load_ms_ / 1e3);
  const std::string changes = weights_only_ ? ModelDifferences(manifest_->model, run.spec().model)
                                            : Differences(manifest_->settings, RecordedSettings(*settings_));
  return changes.empty() ? text : absl::StrCat(text, "Changed since then: ", changes, "\n");
}

std::vector<std::filesystem::path> Resume::damaged() const {
  return search_ ? search_->damaged() : std::vector<std::filesystem::path>();
}

}  // namespace eagerpipe
