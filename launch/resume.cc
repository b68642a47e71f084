#include "launch/resume.h"

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "launch/flag_parser.h"
#include "launch/saved_flags.h"
#include "runtime/checkpoint/save_folder.h"
#include "runtime/profile/stopwatch.h"
#include "runtime/shell_quote.h"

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

// The range of the first weights no longer matters.
std::string ModelDifferences(ModelConfig saved, const ModelConfig& now) {
  saved.init_stddev = now.init_stddev;
  return Differences(KeysAndValues(Serialize(saved)), KeysAndValues(Serialize(now)));
}

std::string DataDifferences(const std::string& saved_fingerprint, const Dataset& data) {
  TextByName saved = KeysAndValues(saved_fingerprint), now = KeysAndValues(data.Fingerprint());
  for (const char* key : kWholeContentKeys) {
    if (saved.contains(key) && now.contains(key)) continue;
    saved.erase(key);
    now.erase(key);
  }
  return Differences(saved, now);
}

// As rank 0 sees it.
std::string CanonicalPath(const std::string& path, Peers& peers) {
  std::error_code ignored;
  const std::filesystem::path whole = std::filesystem::absolute(path, ignored);
  return peers.Gather(std::filesystem::weakly_canonical(whole, ignored) / "", "while starting")[0];
}

bool HaveSameTensors(const ModelConfig& first, const ModelConfig& second) {
  const auto key = [](const ParameterSpec& spec) {
    return std::tie(spec.name, spec.rows, spec.cols, spec.is_tied_copy);
  };
  return first.head_dim == second.head_dim &&
         std::ranges::equal(ParameterTable(first), ParameterTable(second), {}, key, key);
}

}  // namespace

absl::Status Resume::Search(const std::string& path, Peers& peers) {
  EP_ASSIGN_OR_RETURN(search_, CheckpointSearch::Start(path, peers));
  if (in_place_ && search_->empty()) return absl::OkStatus();
  return search_->UseNewest([&](const Checkpoint& checkpoint) {
    Take(checkpoint);
    return absl::OkStatus();
  });
}

// A job script says --finetune or --reset-data every time, and must not start its phase again.
absl::Status Resume::ContinueInPlace() {
  origin_ = manifest_->origin;
  if (settings_->finetune && !origin_.finetune) {
    return Invalid(
        "--finetune starts a new run, which would replace the checkpoints in %s; give it another --save",
        *settings_->save);
  }
  resets_data_ = settings_->reset_data && !origin_.reset_data;
  origin_.reset_data |= resets_data_;
  return absl::OkStatus();
}

// The run in --load may have gone on since, or have been moved or deleted.
absl::Status Resume::ContinuePhase(Peers& peers) {
  origin_ = manifest_->origin;
  const std::string path = CanonicalPath(*settings_->load, peers);
  bool is_same = path == origin_.path;
  if (Resume source; source.Search(*settings_->load, peers).ok()) {
    is_same =
        source.manifest_->run == origin_.run && (is_same || source.manifest_->progress.step == origin_.step);
  }
  if (is_same && settings_->finetune == origin_.finetune && settings_->reset_data == origin_.reset_data)
    return absl::OkStatus();
  return Invalid(
      "--save: %s already holds checkpoints, of a run that did not begin with these --load, --finetune and "
      "--reset-data; continue from them with --load %s, or save to a new folder",
      *settings_->save, ShellQuoted(*settings_->save));
}

absl::StatusOr<Resume> Resume::Find(const Settings& settings, Peers& peers) {
  EP_RETURN_IF_ERROR(NotBoth(settings.finetune, "finetune", settings.reset_data, "reset-data"));
  Resume resume;
  resume.settings_ = &settings;
  resume.origin_ = {.finetune = settings.finetune, .reset_data = settings.reset_data};
  if (settings.save) {
    resume.in_place_ = true;
    resume.loads_itself_ =
        settings.load && CanonicalPath(*settings.load, peers) == CanonicalPath(*settings.save, peers);
    EP_ASSIGN_OR_RETURN(const CheckpointSearch saved, CheckpointSearch::Start(*settings.save, peers));
    if (!saved.empty() && !settings.load) {
      return Invalid(
          "--save: %s already holds checkpoints; continue from them with --load %s, or save to a new folder",
          *settings.save, ShellQuoted(*settings.save));
    }
    if (resume.loads_itself_ || !saved.empty()) {
      EP_RETURN_IF_ERROR(resume.Search(*settings.save, peers));
      if (resume.found())
        EP_RETURN_IF_ERROR(resume.loads_itself_ ? resume.ContinueInPlace() : resume.ContinuePhase(peers));
      return resume;
    }
    resume.in_place_ = false;
  }
  if (!settings.load) return resume;
  EP_RETURN_IF_ERROR(resume.Search(*settings.load, peers));
  resume.origin_.path = CanonicalPath(*settings.load, peers);
  resume.weights_only_ = settings.finetune;
  resume.resets_data_ = settings.reset_data;
  return resume;
}

Progress Resume::start() const {
  Progress progress = continues() ? manifest_->progress : Progress();
  if (resets_data_) progress.samples = 0;
  return progress;
}

void Resume::Take(const Checkpoint& checkpoint) {
  folder_ = checkpoint.folder();
  manifest_ = checkpoint.manifest();
  hf_files_ = checkpoint.hf_files();
  if (!in_place_) std::tie(origin_.run, origin_.step) = std::tie(manifest_->run, manifest_->progress.step);
}

std::optional<SavedModel> Resume::model() const {
  if (!found()) return std::nullopt;
  SavedModel saved{{manifest_->model}, manifest_->first_vocabulary, starts_phase()};
  if (!hf_files_.dtypes.empty()) saved.source.folder = folder_ / kModelFolder;  // it cannot read bytes
  if (hf_files_.texts.contains(kHfTokenizerFile) && (saved.source.folder || starts_phase()))
    saved.tokenizer_folder = folder_ / kModelFolder;
  return saved;
}

absl::Status Resume::CheckFits(const Run& run) const {
  if (!found()) return absl::OkStatus();
  const ModelConfig& model = run.spec().model;
  ModelConfig saved = manifest_->model;
  if (run.model().config.vocabulary <= saved.vocabulary)  // so any more rows are for the data
    saved.vocabulary = std::max(saved.vocabulary, model.vocabulary);
  const std::string model_changes = ModelDifferences(saved, model);
  if (!model_changes.empty() && !(starts_phase() && HaveSameTensors(saved, model))) {
    return Invalid(
        "%s is of another model: %s. Leave out --model to take the checkpoint's; --finetune and --reset-data "
        "allow changes that keep every tensor's shape",
        folder_.string(), model_changes);
  }
  const std::string data_changes = DataDifferences(manifest_->data, run.dataset());
  if (starts_phase() || data_changes.empty()) return absl::OkStatus();
  return Invalid(
      "%s was trained on other data, so its position means nothing here: %s. Give the same data; or, with "
      "another --save, start on this data with --reset-data, or from the weights alone with --finetune",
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
    if (loads_itself_) EP_RETURN_IF_ERROR(ContinueInPlace());  // an older one may be from before --reset-data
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
  absl::StrAppendFormat(&text, "%s %s, read in %.2f s%s\n",
                        weights_only_
                            ? "Took the weights of"
                            : absl::StrCat("Resumed after step ", manifest_->progress.step, " from"),
                        folder_.string(), load_ms_ / 1e3, resets_data_ ? "; the data starts anew" : "");
  std::vector<std::string> changes = {ModelDifferences(manifest_->model, run.spec().model)};
  if (continues()) changes.push_back(Differences(manifest_->settings, RecordedFlags(*settings_)));
  std::erase(changes, "");
  return changes.empty() ? text
                         : absl::StrCat(text, "Changed since then: ", absl::StrJoin(changes, "; "), "\n");
}

std::vector<std::filesystem::path> Resume::damaged() const {
  return search_ && in_place_ ? search_->damaged() : std::vector<std::filesystem::path>();
}

}  // namespace eagerpipe
