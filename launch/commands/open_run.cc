#include "launch/commands/open_run.h"

#include <algorithm>
#include <utility>

#include "launch/flags/data_options.h"
#include "launch/flags/data_vocabulary.h"
#include "launch/flags/resolve.h"
#include "models/families/hub_cache.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {
namespace {

// A download may have been cut short, or have been of the config and the tokenizer alone.
absl::Status CheckWeightsAreDownloaded(const ModelSource& model) {
  if (!model.hub_name) return absl::OkStatus();
  for (const std::string& name :
       WeightFileNames(*model.folder).value_or(std::set<std::string>{kHfWeightsFile})) {
    if (PathExists(*model.folder / name)) continue;
    return Invalid("--model '%s' is only partly in the Hugging Face cache: %s is missing. %s",
                   *model.hub_name, (*model.folder / name).string(), HowToDownload(*model.hub_name));
  }
  return absl::OkStatus();
}

// Other ids past the vocabulary are refused when a step reads them. These are known to be possible, and a
// rare one would end the run hours in.
absl::Status CheckNoAddedTokenIsUsed(const std::vector<TokenFile>& files, int vocabulary) {
  for (const TokenFile& file : files) {
    if (!file.record() || file.record()->vocabulary_size <= vocabulary) continue;
    for (int64_t position = 0; position < file.size(); ++position) {
      if (file.IdAt(position) < vocabulary) continue;
      return Invalid(
          "%s holds token %d, which its tokenizer adds, and a frozen embedding or head cannot grow. Tokenise "
          "without added tokens; or add their rows first, with --train-iters 0 --export and nothing frozen",
          file.path(), file.IdAt(position));
    }
  }
  return absl::OkStatus();
}

// The model, with embedding rows for the tokens that a checkpoint or the data's tokenizer has added.
absl::StatusOr<ModelConfig> FitModelToData(Command command, const Settings& settings,
                                           const ModelSource& model, const std::optional<SavedModel>& saved,
                                           int& added_tokens) {
  ModelConfig config = model.config;
  if (saved && config.vocabulary >= saved->first_vocabulary)
    config.vocabulary = std::max(config.vocabulary, saved->source.config.vocabulary);
  EP_ASSIGN_OR_RETURN(const std::vector<TokenFile> files, OpenTokenFiles(command, settings));
  const auto& tokenizer_folder = saved && saved->tokenizer_folder ? saved->tokenizer_folder : model.folder;
  EP_ASSIGN_OR_RETURN(const int needed, VocabularyFor(files, tokenizer_folder, config.vocabulary));
  if (!TrainsVocabulary(config)) {
    EP_RETURN_IF_ERROR(CheckNoAddedTokenIsUsed(files, config.vocabulary));
  } else if (!saved || saved->may_grow) {
    added_tokens = needed - std::exchange(config.vocabulary, needed);
  }
  EP_RETURN_IF_ERROR(CheckConfig(config));
  return config;
}

// Random weights keep the seed that a checkpoint drew them with.
BaseModel BaseOf(const Settings& settings, const ModelSource& model, const std::optional<SavedModel>& saved) {
  const bool has_earlier = saved && saved->base;
  // A hub name may have come to mean a newer snapshot.
  const bool is_same_name =
      has_earlier && model.hub_name == saved->base->name && PathExists(saved->base->folder);
  if (is_same_name || (has_earlier && !settings.model)) return *saved->base;
  return BaseModel::Of(settings.model.value_or(""), model, has_earlier ? saved->base->seed : settings.seed);
}

absl::Status AddValidation(const Settings& settings, RunInputs& inputs) {
  EP_ASSIGN_OR_RETURN(inputs.validation, OpenValidation(settings, inputs.model, inputs.spec));
  if (inputs.validation) {
    inputs.spec.evaluates = true;
    inputs.spec.separate_documents |= inputs.validation->separates_documents();
  } else if (settings.eval_interval || settings.eval_iters) {
    return Invalid("--%s needs validation data: give --valid-data-path, or --split as in 99,1",
                   settings.eval_interval ? "eval-interval" : "eval-iters");
  }
  return absl::OkStatus();
}

absl::StatusOr<RunInputs> OpenLocally(Command command, const Settings& settings,
                                      const std::optional<SavedModel>& saved,
                                      const std::vector<Placement>& ranks) {
  EP_ASSIGN_OR_RETURN(const ModelSource model, ResolveModel(settings, saved ? &saved->source : nullptr));
  std::optional<BaseModel> base;
  if (model.config.tuning.is_partial()) base = BaseOf(settings, model, saved);
  if (command == kTrain) EP_RETURN_IF_ERROR(CheckExportFlags(settings, model.config, base));
  if (saved && saved->may_grow && !settings.reset_data && settings.given_directly.contains("lora-adapter"))
    return Invalid(
        "--lora-adapter and the checkpoint in --load both give the weights to start from; leave one out");
  int added_tokens = 0;
  EP_ASSIGN_OR_RETURN(const ModelConfig config,
                      FitModelToData(command, settings, model, saved, added_tokens));
  EP_ASSIGN_OR_RETURN(RunSpec spec, ResolveRunSpec(command, settings, config, static_cast<int>(ranks.size()),
                                                   ranks[0].device.kind, NcclUsesOnlySockets(ranks)));
  EP_ASSIGN_OR_RETURN(Dataset dataset, OpenDataset(command, settings, model, spec));
  spec.separate_documents = dataset.separates_documents();
  spec.evaluates = command == kEval;
  spec.trains = command != kEval;
  if (spec.trains) {
    EP_ASSIGN_OR_RETURN(spec.balancing,
                        ResolveBalancing(settings, config, /*from_scratch=*/!saved && !model.folder));
  }
  RunInputs inputs{settings.model, model, added_tokens, std::move(spec), std::move(dataset)};
  inputs.base = std::move(base);
  inputs.adapter_folder = settings.lora_adapter;
  if (command == kTrain) EP_RETURN_IF_ERROR(AddValidation(settings, inputs));
  return inputs;
}

}  // namespace

absl::StatusOr<Cluster> JoinCluster(const Settings& settings, Peers& peers) {
  std::optional<DeviceKind> kind;
  if (settings.device != "auto") kind = settings.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  return JoinCluster(peers, kind, settings.share_gpu);
}

absl::StatusOr<RunInputs> OpenInputsToPlan(const Settings& settings, const std::optional<SavedModel>& saved,
                                           DeviceKind device) {
  return OpenLocally(kTrain, settings, saved, {{.device = {device}}});
}

absl::StatusOr<RunInputs> OpenInputs(Command command, const Settings& settings,
                                     const std::optional<SavedModel>& saved, const Cluster& cluster,
                                     Peers& peers) {
  absl::StatusOr<RunInputs> inputs = OpenLocally(command, settings, saved, cluster.ranks);
  const bool reads_model = inputs.ok() && !saved;
  EP_RETURN_IF_ERROR(peers.Agree(reads_model ? CheckWeightsAreDownloaded(inputs->model) : inputs.status()));
  const bool needs_fingerprint =
      saved ? saved->base.has_value() : command == kTrain && (settings.save || settings.export_dir);
  if (inputs->base && needs_fingerprint) {
    EP_ASSIGN_OR_RETURN(inputs->base->fingerprint, inputs->base->FindFingerprint(inputs->spec.model, peers));
  }
  return inputs;
}

}  // namespace eagerpipe
