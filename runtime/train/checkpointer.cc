#include "runtime/train/checkpointer.h"

#include <utility>

#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/merged_export.h"
#include "runtime/checkpoint/shared_folder.h"
#include "runtime/train/model_files.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {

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
  HfExport::Weights mine;
  for (const StateTensor& part : run_.trainer().State()) {
    if (part.kind != StateTensor::Kind::kMaster || part.is_duplicate) continue;
    mine.insert({part.name,
                 {part.region, [this, part] { return run_.trainer().host_copier().Download(part.tensor); }}});
  }
  for (const HfExport& target : ExportsAt(step)) {
    EP_ASSIGN_OR_RETURN(const bool is_done, target.IsDone(step, peers_));
    if (is_done) {
      console.Print(
          absl::StrFormat("%s already holds step %d, and is left as it is\n", target.folder.string(), step));
      continue;
    }
    EP_RETURN_IF_ERROR(WithContext(target.flag(), WriteExport(target, mine, step, peers_)));
    console.Print(absl::StrFormat("Exported %sstep %d to %s\n", target.is_adapter ? "the adapter of " : "",
                                  step, target.folder.string()));
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
