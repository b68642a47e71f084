#include "launch/commands/commands.h"
#include "launch/console/console.h"
#include "models/params/parameter_spec.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_export.h"
#include "runtime/checkpoint/search.h"
#include "runtime/checkpoint/shared_folder.h"

namespace eagerpipe {
namespace {

absl::Status LendTokenizer(const std::string& model, HfExport& target) {
  EP_ASSIGN_OR_RETURN(const ModelSource lender, FindModel(model));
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

}  // namespace

absl::Status ExportCommand(const Settings& settings, Peers& peers) {
  if (!settings.load || !settings.export_dir)
    return Invalid("export needs --load, a folder that train's --save wrote, and --export, a new folder");
  const std::string name = NewSharedName(peers);
  std::string done;
  EP_ASSIGN_OR_RETURN(CheckpointSearch search, CheckpointSearch::Start(*settings.load, peers));
  const auto write = [&](const Checkpoint& checkpoint) {
    const Manifest& manifest = checkpoint.manifest();
    HfExport target{*settings.export_dir,  manifest.model,     checkpoint.hf_files(),
                    settings.export_dtype, manifest.precision, {{name, manifest.progress.step}}};
    if (settings.model) EP_RETURN_IF_ERROR(peers.Agree(LendTokenizer(*settings.model, target)));
    EP_RETURN_IF_ERROR(target.CheckFolder(peers));
    HfExport::Weights mine;
    for (const ParameterSpec& spec : ParameterTable(target.model)) {
      if (peers.rank() != 0) break;
      mine.insert({spec.name, {WholeOf(spec), [&checkpoint, spec] { return checkpoint.ReadWeight(spec); }}});
    }
    done = absl::StrFormat("Exported %s to %s\n", checkpoint.folder().string(), *settings.export_dir);
    return target.Write(mine, manifest.progress.step, peers);
  };
  EP_RETURN_IF_ERROR(search.UseNewest(write));
  if (peers.rank() == 0) Print(search.skipped() + done);
  return absl::OkStatus();
}

}  // namespace eagerpipe
