#include "launch/keeper.h"

#include <algorithm>

#include "kernels/device/status.h"
#include "launch/console.h"

namespace eagerpipe {

absl::Status Keeper::CheckFlags() const {
  if (!settings_.save && (settings_.save_interval || settings_.exit_duration_in_mins)) {
    return Invalid("--%s needs --save, a folder for the checkpoints",
                   settings_.save_interval ? "save-interval" : "exit-duration-in-mins");
  }
  return absl::OkStatus();
}

absl::Status Keeper::CheckFinetuneHasWeights() const {
  if (!settings_.finetune || resume_.found() ||
      PathExists(std::filesystem::path(settings_.model.value_or("")) / kHfConfigFile))
    return absl::OkStatus();
  return Invalid("--finetune needs weights: a checkpoint in --load, or a Hugging Face folder in --model");
}

absl::Status Keeper::ClaimSaveFolder() {
  const Seconds patience(std::min(10.0, settings_.timeout_s));  // the ranks of a killed job linger
  EP_ASSIGN_OR_RETURN(folder_, SaveFolder::Claim(*settings_.save, patience, peers_));
  std::error_code ignored;
  const bool is_same =
      settings_.load && std::filesystem::equivalent(*settings_.load, *settings_.save, ignored);
  in_place_ = !peers_.Gather(is_same ? "same" : "", "while starting")[0].empty();
  absl::StatusOr<CheckpointNames> names = ListCheckpoints(*settings_.save);
  if (names.ok() && std::filesystem::exists(folder_->path() / kManifestFile, ignored)) {
    names = Invalid("%s is one checkpoint; give the folder that holds it, or a new one", *settings_.save);
  } else if (names.ok() && !in_place_ && !names->finished.empty()) {
    names =
        Invalid("%s already holds checkpoints; continue from them with --load %s, or save to a new folder",
                *settings_.save, *settings_.save);
  }
  return peers_.Agree(names.status());
}

absl::StatusOr<HfFiles> Keeper::ChooseHfFiles() const {
  if (!resume_.found()) return CollectHfFiles(*settings_.model, run_.model(), std::nullopt);
  if (Serialize(resume_.manifest().model) == Serialize(run_.spec().model)) return resume_.hf_files();
  return CollectHfFiles(*settings_.model, run_.model(), resume_.hf_files());
}

absl::Status Keeper::Prepare() {
  EP_RETURN_IF_ERROR(peers_.Agree(CheckFlags()));
  if (settings_.save) {
    stop_request_.emplace(settings_.exit_duration_in_mins);
    EP_RETURN_IF_ERROR(WithContext("--save", ClaimSaveFolder()));
  }
  EP_ASSIGN_OR_RETURN(resume_, Resume::Find(settings_, in_place_, peers_));
  EP_RETURN_IF_ERROR(peers_.Agree(CheckFinetuneHasWeights()));
  EP_RETURN_IF_ERROR(run_.Prepare(resume_.model()));
  EP_RETURN_IF_ERROR(peers_.Agree(resume_.CheckFits(run_)));
  if (!settings_.save && !settings_.export_dir) return absl::OkStatus();

  absl::StatusOr<HfFiles> files = ChooseHfFiles();
  EP_RETURN_IF_ERROR(peers_.Agree(files.status()));
  export_ = {.folder = settings_.export_dir.value_or(""),
             .model = run_.spec().model,
             .files = *std::move(files),
             .run = in_place_ && resume_.found() ? resume_.manifest().run : NewSharedName(peers_)};
  return settings_.export_dir ? export_.CheckFolder(peers_) : absl::OkStatus();
}

absl::StatusOr<Progress> Keeper::Start() {
  EP_RETURN_IF_ERROR(run_.Start(resume_.found()));
  const Watchdog::Pause pause(peers_.watchdog());  // the rest waits for disks, and pins much memory
  EP_RETURN_IF_ERROR(resume_.Restore(run_));
  if (run_.is_first_rank()) Print(resume_.Report(run_));
  const Manifest from = resume_.continues() ? resume_.manifest() : Manifest();
  if (folder_) {
    const auto damaged = in_place_ ? resume_.damaged() : std::vector<std::filesystem::path>();
    EP_RETURN_IF_ERROR(peers_.Agree(run_.is_first_rank() ? folder_->Tidy(damaged) : absl::OkStatus()));
    EP_ASSIGN_OR_RETURN(writer_, CheckpointWriter::Create(*folder_, settings_.keep_checkpoints, export_.files,
                                                          run_.trainer(), run_.device(), peers_));
    if (in_place_ && resume_.found()) saved_step_ = from.progress.step;
  }
  EP_RETURN_IF_ERROR(run_.OpenOutput({export_.run, from.run, from.progress.step, from.records}));
  return from.progress;
}

absl::Status Keeper::WithWayBack(const absl::Status& failed_save) const {
  if (failed_save.ok()) return failed_save;
  return Invalid("%s. Earlier checkpoints are intact: mend the cause, and continue with --load %s",
                 failed_save.message(), *settings_.save);
}

absl::StatusOr<std::optional<std::string>> Keeper::Poll(int64_t step) {
  if (!writer_) return std::nullopt;
  EP_RETURN_IF_ERROR(WithWayBack(writer_->Poll()));
  return stop_request_->Poll(peers_, absl::StrCat("after step ", step));
}

absl::Status Keeper::Save(const Progress& progress) {
  if (!writer_ || std::exchange(saved_step_, progress.step) == progress.step) return absl::OkStatus();
  std::error_code ignored;
  return WithWayBack(writer_->Start(
      {.run = export_.run,
       .progress = progress,
       .model = run_.spec().model,
       .data = run_.dataset().Fingerprint(),
       .settings = RecordedSettings(settings_),
       .records = run_.is_first_rank() ? std::filesystem::absolute(run_.output().path(), ignored) : ""}));
}

absl::Status Keeper::WaitForSave() { return writer_ ? WithWayBack(writer_->Wait()) : absl::OkStatus(); }

absl::Status Keeper::Export(int64_t step) {
  if (!settings_.export_dir) return absl::OkStatus();
  HfExport::Weights mine;
  for (const StateTensor& part : run_.trainer().State()) {
    if (part.kind != StateTensor::Kind::kMaster || part.is_duplicate) continue;
    mine.insert({part.name,
                 {part.block, [this, part] { return run_.trainer().host_copier().Download(part.tensor); }}});
  }
  EP_RETURN_IF_ERROR(WithContext("--export", export_.Write(mine, step, peers_)));
  if (run_.is_first_rank()) Print(absl::StrFormat("Exported step %d to %s\n", step, *settings_.export_dir));
  return absl::OkStatus();
}

}  // namespace eagerpipe
