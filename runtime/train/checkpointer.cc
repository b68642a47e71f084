#include "runtime/train/checkpointer.h"

#include <utility>

#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/merged_export.h"
#include "runtime/checkpoint/shared_folder.h"
#include "runtime/train/model_files.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {
namespace {

// Data-parallel ranks all hold a frozen weight, and write the same bytes for it.
HfExport::Weights HeldWeights(Trainer& trainer, bool with_frozen) {
  HfExport::Weights weights;
  for (const Parameter& parameter : trainer.parameters().held()) {
    if (trainer.parameters().IsDuplicate(parameter) || !(parameter.spec->trains || with_frozen)) continue;
    for (const LocalRegion& local : parameter.own_regions) {
      const Tensor tensor = local.In(parameter.own.master);
      weights.insert({parameter.spec->name,
                      {local.region, [&trainer, tensor] { return trainer.host_copier().Download(tensor); }}});
    }
  }
  return weights;
}

}  // namespace

absl::Status Checkpointer::Prepare(Console& console) {
  if (!folder_ && !options_.exports()) return absl::OkStatus();
  std::vector<std::string> notes;
  absl::StatusOr<HfFiles> files = ChooseHfFiles(resume_, run_, options_.takes_steps, notes);
  EP_RETURN_IF_ERROR(peers_.Agree(files.status()));
  console.Warn(notes);
  hf_files_ = *std::move(files);
  launch_ = NewSharedName(peers_);
  run_name_ = resume_.in_place() ? resume_.manifest().run : launch_;
  for (const HfExport& target : ExportsAt(resume_.start().step))
    EP_RETURN_IF_ERROR(target.CheckFolder(peers_));
  return absl::OkStatus();
}

absl::Status Checkpointer::Start() {
  if (!folder_) return absl::OkStatus();
  EP_RETURN_IF_ERROR(
      peers_.Agree(run_.is_first_rank() ? folder_->Tidy(resume_.damaged()) : absl::OkStatus()));
  EP_ASSIGN_OR_RETURN(writer_, CheckpointWriter::Create(*folder_, options_.keep, hf_files_, run_.trainer(),
                                                        run_.device(), peers_));
  if (resume_.in_place()) saved_step_ = resume_.start().step;
  since_save_ = Stopwatch();
  return absl::OkStatus();
}

Lineage Checkpointer::lineage() const {
  if (!resume_.continues()) return {.run = run_name_};
  const Manifest& from = resume_.manifest();
  return {run_name_, from.run, from.progress.step, from.records};
}

absl::Status Checkpointer::WithResumeHint(const absl::Status& failed_save) const {
  if (failed_save.ok()) return failed_save;
  return Invalid("%s. Earlier checkpoints are intact: mend the cause, and continue with --load %s",
                 failed_save.message(), ShellQuoted(folder_->path()));
}

absl::Status Checkpointer::Poll() { return writer_ ? WithResumeHint(writer_->Poll()) : absl::OkStatus(); }

Launches Checkpointer::LaunchesUpTo(int64_t step) const {
  Launches launches = resume_.in_place() ? resume_.manifest().launches : Launches();
  if (launches.empty() || step > resume_.start().step) launches[launch_] = step;
  return launches;
}

std::string Checkpointer::PrecisionAt(int64_t step) const {
  if (step > resume_.start().step) return PrecisionName(run_.spec());
  return resume_.found() ? resume_.manifest().precision : "";
}

std::vector<HfExport> Checkpointer::ExportsAt(int64_t step) const {
  return ExportsTo(options_.export_dir, options_.adapter_dir,
                   {"", run_.spec().model, hf_files_, options_.export_dtype, PrecisionAt(step),
                    LaunchesUpTo(step), run_.inputs().base});
}

absl::Status Checkpointer::Save(const Progress& progress, const LearningRate& rate) {
  if (!writer_ || std::exchange(saved_step_, progress.step) == progress.step) return absl::OkStatus();
  std::error_code ignored;
  const std::filesystem::path records =
      run_.is_first_rank() ? std::filesystem::absolute(run_.output().path(), ignored) : "";
  const absl::Status status =
      writer_->Start({.run = run_name_,
                      .origin = resume_.origin(),
                      .launches = LaunchesUpTo(progress.step),
                      .progress = progress,
                      .rate = rate,
                      .precision = PrecisionAt(progress.step),
                      .model = run_.spec().model,
                      .base = run_.inputs().base,
                      .first_vocabulary = resume_.found() ? resume_.manifest().first_vocabulary
                                                          : run_.inputs().model.config.vocabulary,
                      .data = run_.dataset().Fingerprint(),
                      .settings = options_.flags,
                      .records = records},
                     records / kMetricsFile);
  since_save_ = Stopwatch();
  return WithResumeHint(status);
}

absl::Status Checkpointer::WaitForSave() {
  return writer_ ? WithResumeHint(writer_->Wait()) : absl::OkStatus();
}

absl::Status Checkpointer::Export(int64_t step, Console& console) {
  const HfExport::Weights mine = HeldWeights(run_.trainer(), /*with_frozen=*/false);
  for (const HfExport& target : ExportsAt(step)) {
    EP_ASSIGN_OR_RETURN(const bool is_done, target.IsDone(step, peers_));
    if (is_done) {
      console.Print(
          absl::StrFormat("%s already holds step %d, and is left as it is\n", target.folder.string(), step));
      continue;
    }
    absl::Status status = WriteExport(target, mine, step, peers_);
    // No adapter is left to merge later, so this is the last chance to keep what has trained.
    if (absl::IsFailedPrecondition(status) && target.model.tuning.lora_rank == 0) {
      console.Warn({absl::StrCat("the export takes the frozen weights as the run computed with them, since ",
                                 status.message())});
      status = target.Write(HeldWeights(run_.trainer(), /*with_frozen=*/true), step, peers_);
    }
    EP_RETURN_IF_ERROR(WithContext(target.flag(), status));
    console.Print(absl::StrFormat("Exported %sstep %d to %s\n", target.is_adapter ? "the adapter of " : "",
                                  step, target.folder.string()));
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
