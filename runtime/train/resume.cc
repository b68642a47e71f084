#include "runtime/train/resume.h"

#include "absl/strings/str_join.h"
#include "models/layers/tuning.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/stopwatch.h"
#include "runtime/checkpoint/save_folder.h"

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

// The standard deviation of the initial weights no longer matters.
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

// A checkpoint holds only what trains, so nothing else can start to.
absl::Status CheckSameTuning(const Manifest& saved, const RunInputs& inputs) {
  const std::string before = DescribeTuning(saved.model), now = DescribeTuning(inputs.spec.model);
  if (before == now) return saved.base ? CheckSameBase(*saved.base, *inputs.base) : absl::OkStatus();
  return Invalid(
      "it trained %s, and this run would train %s. Leave out --freeze and the --lora flags to go on as it "
      "did; or "
      "write its model with `eagerpipe export`, and start from that with --model",
      before, now);
}

// Collective. Hosts may mount a folder at different paths, so all ranks take rank 0's.
std::string PathOnFirstRank(const std::string& path, Peers& peers) {
  return peers.Gather(CanonicalPath(path), "while starting")[0];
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
  if (options_.finetune && !origin_.finetune) {
    return Invalid(
        "--finetune starts a new run, which would replace the checkpoints in %s; give it another --save",
        *options_.save);
  }
  resets_data_ = options_.reset_data && !origin_.reset_data;
  origin_.reset_data |= resets_data_;
  return absl::OkStatus();
}

// The run in --load may have gone on since, or have been moved or deleted.
absl::Status Resume::ContinuePhase(Peers& peers) {
  origin_ = manifest_->origin;
  const std::string path = PathOnFirstRank(*options_.load, peers);
  bool is_same = path == origin_.path;
  if (Resume source; source.Search(*options_.load, peers).ok()) {
    is_same =
        source.manifest_->run == origin_.run && (is_same || source.manifest_->progress.step == origin_.step);
  }
  if (is_same && options_.finetune == origin_.finetune && options_.reset_data == origin_.reset_data)
    return absl::OkStatus();
  return Invalid(
      "--save: %s already holds checkpoints, of a run that did not begin with these --load, --finetune and "
      "--reset-data; continue from them with --load %s, or save to a new folder",
      *options_.save, ShellQuoted(*options_.save));
}

absl::StatusOr<Resume> Resume::Find(const ResumeOptions& options, Peers& peers) {
  Resume resume;
  resume.options_ = options;
  resume.origin_ = {.finetune = options.finetune, .reset_data = options.reset_data};
  if (options.save) {
    resume.in_place_ = true;
    resume.loads_itself_ =
        options.load && PathOnFirstRank(*options.load, peers) == PathOnFirstRank(*options.save, peers);
    EP_ASSIGN_OR_RETURN(const CheckpointSearch saved, CheckpointSearch::Start(*options.save, peers));
    if (!saved.empty() && !options.load) {
      return Invalid(
          "--save: %s already holds checkpoints; continue from them with --load %s, or save to a new folder",
          *options.save, ShellQuoted(*options.save));
    }
    if (resume.loads_itself_ || !saved.empty()) {
      EP_RETURN_IF_ERROR(resume.Search(*options.save, peers));
      if (resume.found())
        EP_RETURN_IF_ERROR(resume.loads_itself_ ? resume.ContinueInPlace() : resume.ContinuePhase(peers));
      return resume;
    }
    resume.in_place_ = false;
  }
  if (!options.load) return resume;
  EP_RETURN_IF_ERROR(resume.Search(*options.load, peers));
  resume.origin_.path = PathOnFirstRank(*options.load, peers);
  resume.weights_only_ = options.finetune;
  resume.resets_data_ = options.reset_data;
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
  SavedModel saved{{manifest_->model}, manifest_->first_vocabulary, starts_phase(), {}, manifest_->base};
  if (!hf_files_.dtypes.empty())
    saved.source.folder = folder_ / kModelFolder;  // pretrained, so raw text is refused
  if (hf_files_.texts.contains(kHfTokenizerFile) && (saved.source.folder || starts_phase()))
    saved.tokenizer_folder = folder_ / kModelFolder;
  return saved;
}

absl::Status Resume::CheckFits(const Run& run) const {
  if (!found()) return absl::OkStatus();
  const ModelConfig& model = run.spec().model;
  ModelConfig saved = manifest_->model;
  if (run.inputs().model.config.vocabulary <= saved.vocabulary)  // so any more rows are for the data
    saved.vocabulary = std::max(saved.vocabulary, model.vocabulary);
  const std::string model_changes = ModelDifferences(saved, model);
  if (!model_changes.empty() && !(starts_phase() && HaveSameTensors(Untuned(saved), Untuned(model)))) {
    return Invalid(
        "%s is of another model: %s. Leave out --model to take the checkpoint's; --finetune and --reset-data "
        "allow changes that keep every tensor's shape",
        folder_.string(), model_changes);
  }
  EP_RETURN_IF_ERROR(WithContext(folder_.string(), CheckSameTuning(*manifest_, run.inputs())));
  const std::string data_changes = DataDifferences(manifest_->data, run.dataset());
  if (starts_phase() || data_changes.empty()) return absl::OkStatus();
  return Invalid(
      "%s was trained on other data, so its position means nothing here: %s. Give the same data; or, with "
      "another --save, start on this data with --reset-data, or from the weights alone with --finetune",
      folder_.string(), data_changes);
}

absl::Status Resume::Upload(const Checkpoint& checkpoint, Run& run) const {
  // All ranks must decide alike, since finding FP8 scales anew is collective.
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

std::string Resume::Report(const Run& run, const TextByName& flags) const {
  if (!search_) return "";
  std::string text = search_->skipped();
  if (!found()) return text + *options_.load + " has no checkpoint yet, so the run starts at step 1\n";
  absl::StrAppendFormat(&text, "%s %s, read in %.2f s%s\n",
                        weights_only_
                            ? "Took the weights of"
                            : absl::StrCat("Resumed after step ", manifest_->progress.step, " from"),
                        folder_.string(), load_ms_ / 1e3, resets_data_ ? "; the data starts anew" : "");
  std::vector<std::string> changes = {ModelDifferences(manifest_->model, run.spec().model)};
  TextByName earlier = manifest_->settings;
  std::erase_if(earlier, [&](const auto& flag) {  // the checkpoint stands in for these
    const std::string& name = flag.first;
    return !flags.contains(name) && (name == "--model" || name == "--freeze" || name.starts_with("--lora-"));
  });
  if (continues()) changes.push_back(Differences(earlier, flags));
  std::erase(changes, "");
  return changes.empty() ? text
                         : absl::StrCat(text, "Changed since then: ", absl::StrJoin(changes, "; "), "\n");
}

std::vector<std::filesystem::path> Resume::damaged() const {
  return search_ && in_place_ ? search_->damaged() : std::vector<std::filesystem::path>();
}

}  // namespace eagerpipe
