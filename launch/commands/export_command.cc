#include "launch/commands/commands.h"
#include "launch/console/console.h"
#include "launch/flags/model_options.h"
#include "models/params/parameter_spec.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/merged_export.h"
#include "runtime/checkpoint/search.h"
#include "runtime/checkpoint/shared_folder.h"

namespace eagerpipe {
namespace {

absl::Status LendTokenizer(const std::string& model, const ModelSource& lender, HfExport& target) {
  if (target.files.HasTokenizer())
    return Invalid("the checkpoint has a tokenizer of its own; leave out --model");
  if (lender.config.vocabulary != target.model.vocabulary) {
    return Invalid("--model %s has a vocabulary of %d, and the checkpoint one of %d", model,
                   lender.config.vocabulary, target.model.vocabulary);
  }
  if (lender.folder) EP_RETURN_IF_ERROR(target.files.TakeTokenizerOfModel(*lender.folder));
  return target.files.HasTokenizer() ? absl::OkStatus()
                                     : Invalid("--model %s is not a folder with a tokenizer", model);
}

// Collective. --model is the base model of a checkpoint that has a pretrained one, and else lends its
// tokenizer.
absl::Status TakeModel(const std::string& model, HfExport& target, Peers& peers) {
  const absl::StatusOr<ModelSource> source = FindModel(model);
  EP_RETURN_IF_ERROR(peers.Agree(source.status()));
  if (!target.base || target.base->folder.empty()) return peers.Agree(LendTokenizer(model, *source, target));
  BaseModel moved = BaseModel::Of(model, *source, target.base->seed);
  EP_ASSIGN_OR_RETURN(moved.fingerprint, moved.FindFingerprint(target.model, peers));
  return WithContext("--load", CheckSameBase(std::exchange(*target.base, moved), moved));
}

}  // namespace

absl::Status ExportCommand(const Settings& settings, Peers& peers) {
  if (!settings.load || (!settings.export_dir && !settings.export_adapter))
    return Invalid("export needs --load, a folder that train's --save wrote, and --export, a new folder");
  const std::string name = NewSharedName(peers);
  std::string done;
  EP_ASSIGN_OR_RETURN(CheckpointSearch search, CheckpointSearch::Start(*settings.load, peers));
  const auto write = [&](const Checkpoint& checkpoint) {
    const Manifest& manifest = checkpoint.manifest();
    HfExport either{"",
                    manifest.model,
                    checkpoint.hf_files(),
                    settings.export_dtype,
                    manifest.precision,
                    {{name, manifest.progress.step}},
                    manifest.base};
    if (settings.model) EP_RETURN_IF_ERROR(TakeModel(*settings.model, either, peers));
    EP_RETURN_IF_ERROR(CheckExportFlags(settings, manifest.model, either.base));
    const std::vector<HfExport> targets = ExportsTo(settings.export_dir, settings.export_adapter, either);
    for (const HfExport& target : targets) EP_RETURN_IF_ERROR(target.CheckFolder(peers));
    HfExport::Weights mine;
    for (const ParameterSpec& spec : ParameterTable(manifest.model)) {
      if (peers.rank() != 0 || !spec.trains) continue;
      mine.insert({spec.name, {WholeOf(spec), [&checkpoint, spec] { return checkpoint.ReadWeight(spec); }}});
    }
    for (const HfExport& target : targets) {
      EP_RETURN_IF_ERROR(WriteExport(target, mine, manifest.progress.step, peers));
      absl::StrAppendFormat(&done, "Exported %s to %s\n", checkpoint.folder().string(),
                            target.folder.string());
    }
    return absl::OkStatus();
  };
  EP_RETURN_IF_ERROR(search.UseNewest(write));
  if (peers.rank() == 0) Print(search.skipped() + done);
  return absl::OkStatus();
}

}  // namespace eagerpipe
