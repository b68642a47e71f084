#include "launch/keeper.h"

#include "kernels/device/status.h"
#include "launch/console.h"
#include "launch/describe.h"
#include "launch/model_files.h"
#include "launch/resolve.h"
#include "launch/same_run.h"
#include "launch/saved_flags.h"
#include "launch/world.h"
#include "runtime/shell_quote.h"

namespace eagerpipe {

absl::Status Keeper::CheckFlags() const {
  for (const char* flag : {"save-interval", "save-interval-mins", "exit-duration-in-mins"}) {
    if (!settings_.save && settings_.given.contains(flag))
      return Invalid("--%s needs --save, a folder for the checkpoints", flag);
  }
  if (settings_.export_dtype && !settings_.export_dir)
    return Invalid("--export-dtype needs --export, a folder for the model");
  return absl::OkStatus();
}

absl::Status Keeper::CheckPhaseHasWeights() const {
  if (resume_.found()) return absl::OkStatus();
  if (settings_.reset_data) return Invalid("--reset-data needs a checkpoint in --load");
  if (!settings_.finetune || PathExists(std::filesystem::path(settings_.model.value_or("")) / kHfConfigFile))
    return absl::OkStatus();
  return Invalid("--finetune needs weights: a checkpoint in --load, or a Hugging Face folder in --model");
}

absl::Status Keeper::ClaimSaveFolder() {
  EP_ASSIGN_OR_RETURN(folder_, SaveFolder::Claim(*settings_.save, LockPatience(settings_), peers_));
  return peers_.Agree(
      PathExists(folder_->path() / kManifestFile)
          ? Invalid("%s is one checkpoint; give the folder that holds it, or a new one", *settings_.save)
          : absl::OkStatus());
}

absl::Status Keeper::Prepare() {
  EP_RETURN_IF_ERROR(peers_.Agree(CheckFlags()));
  if (settings_.save) {
    stop_request_.emplace(settings_.exit_duration_in_mins);
    EP_RETURN_IF_ERROR(WithContext("--save", ClaimSaveFolder()));
  }
  EP_ASSIGN_OR_RETURN(resume_, Resume::Find(settings_, peers_));
  EP_RETURN_IF_ERROR(peers_.Agree(CheckPhaseHasWeights()));
  if (resume_.continues()) {
    InheritFlags(resume_.manifest().settings, settings_);
    EP_RETURN_IF_ERROR(CheckSameSettings(kTrain, settings_, peers_));
  }
  EP_RETURN_IF_ERROR(run_.Prepare(resume_.model()));
  EP_RETURN_IF_ERROR(peers_.Agree(resume_.CheckFits(run_)));
  if (!settings_.save && !settings_.export_dir) return absl::OkStatus();

  std::vector<std::string> notes;
  absl::StatusOr<HfFiles> files = ChooseHfFiles(settings_, resume_, run_, notes);
  EP_RETURN_IF_ERROR(peers_.Agree(files.status()));
  PrintWarnings(notes, peers_);
  hf_files_ = *std::move(files);
  launch_ = NewSharedName(peers_);
  run_name_ = resume_.in_place() ? resume_.manifest().run : launch_;
  return settings_.export_dir ? ExportAt(resume_.start().step).CheckFolder(peers_) : absl::OkStatus();
}

absl::Status Keeper::CheckEnding(int64_t last_step) {
  const int64_t start = resume_.start().step;
  if (settings_.save || start >= last_step) return absl::OkStatus();
  const int64_t stop = RoundUp(start + 1, settings_.exit_interval.value_or(last_step));
  if (settings_.export_dir && stop < last_step) {
    return Invalid(
        "--exit-interval would stop the run at step %d of %d, before --export, and keep nothing; add --save, "
        "or lower --train-iters",
        stop, last_step);
  }
  if (!settings_.export_dir && (run_.model().folder || resume_.found()))
    PrintWarnings({"without --save or --export, the weights that this run trains are not kept"}, peers_);
  return absl::OkStatus();
}

std::optional<double> Keeper::MinutesBetweenSaves() const {
  constexpr double kDefaultMinutes = 30;
  if (settings_.save_interval) return settings_.save_interval_mins;
  return settings_.save_interval_mins.value_or(kDefaultMinutes);
}

std::string Keeper::HowToStop() const {
  std::string text = "Saving to " + *settings_.save;
  if (settings_.save_interval) absl::StrAppend(&text, " every ", *settings_.save_interval, " steps,");
  if (const std::optional<double> minutes = MinutesBetweenSaves())
    absl::StrAppendFormat(&text, " every %g minutes,", *minutes);
  return text + " and at the end. To stop safely, " +
         (StartedByLauncher()
              ? "send SIGUSR1 to the launcher or a rank; after Ctrl-C or SIGTERM, a bare mpirun does "
                "not wait for the save\n"
              : "press Ctrl-C, or send SIGTERM or SIGUSR1\n");
}

absl::Status Keeper::Start() {
  EP_RETURN_IF_ERROR(run_.Start(resume_.found()));
  const Watchdog::Pause pause(peers_.watchdog());  // the rest waits for disks, and pins much memory
  EP_RETURN_IF_ERROR(resume_.Restore(run_));
  if (run_.is_first_rank()) Print(resume_.Report(run_) + (folder_ ? HowToStop() : ""));
  const Manifest from = resume_.continues() ? resume_.manifest() : Manifest();
  if (folder_) {
    EP_RETURN_IF_ERROR(
        peers_.Agree(run_.is_first_rank() ? folder_->Tidy(resume_.damaged()) : absl::OkStatus()));
    EP_ASSIGN_OR_RETURN(writer_, CheckpointWriter::Create(*folder_, settings_.keep_checkpoints, hf_files_,
                                                          run_.trainer(), run_.device(), peers_));
    if (resume_.in_place()) saved_step_ = from.progress.step;
  }
  since_save_ = Stopwatch();
  return run_.OpenOutput({run_name_, from.run, from.progress.step, from.records});
}

absl::Status Keeper::WithWayBack(const absl::Status& failed_save) const {
  if (failed_save.ok()) return failed_save;
  return Invalid("%s. Earlier checkpoints are intact: mend the cause, and continue with --load %s",
                 failed_save.message(), ShellQuoted(*settings_.save));
}

absl::StatusOr<Keeper::Requests> Keeper::Poll(int64_t step) {
  Requests requests;
  if (!writer_) return requests;
  EP_RETURN_IF_ERROR(WithWayBack(writer_->Poll()));
  const std::optional<double> minutes = MinutesBetweenSaves();
  const bool is_due = minutes && since_save_.Milliseconds() >= *minutes * 60e3;
  const std::string mine = (is_due ? "+" : "-") + stop_request_->Reason(peers_.rank());
  for (const std::string& theirs : peers_.Gather(mine, absl::StrCat("after step ", step))) {
    requests.save |= theirs[0] == '+';
    if (theirs.size() > 1 && !requests.stop_reason) requests.stop_reason = theirs.substr(1);
  }
  return requests;
}

Launches Keeper::LaunchesUpTo(int64_t step) const {
  Launches launches = resume_.in_place() ? resume_.manifest().launches : Launches();
  if (launches.empty() || step > resume_.start().step) launches[launch_] = step;
  return launches;
}

std::string Keeper::PrecisionAt(int64_t step) const {
  if (step > resume_.start().step) return PrecisionName(run_.spec());
  return resume_.found() ? resume_.manifest().precision : "";
}

HfExport Keeper::ExportAt(int64_t step) const {
  return {*settings_.export_dir,  run_.spec().model, hf_files_,
          settings_.export_dtype, PrecisionAt(step), LaunchesUpTo(step)};
}

absl::Status Keeper::Save(const Progress& progress, const LearningRate& rate) {
  if (!writer_ || std::exchange(saved_step_, progress.step) == progress.step) return absl::OkStatus();
  std::error_code ignored;
  const absl::Status status = writer_->Start(
      {.run = run_name_,
       .origin = resume_.origin(),
       .launches = LaunchesUpTo(progress.step),
       .progress = progress,
       .rate = rate,
       .precision = PrecisionAt(progress.step),
       .model = run_.spec().model,
       .first_vocabulary =
           resume_.found() ? resume_.manifest().first_vocabulary : run_.model().config.vocabulary,
       .data = run_.dataset().Fingerprint(),
       .settings = RecordedFlags(settings_),
       .records = run_.is_first_rank() ? std::filesystem::absolute(run_.output().path(), ignored) : ""});
  since_save_ = Stopwatch();
  return WithWayBack(status);
}

absl::Status Keeper::WaitForSave() { return writer_ ? WithWayBack(writer_->Wait()) : absl::OkStatus(); }

absl::Status Keeper::Export(int64_t step) {
  if (!settings_.export_dir) return absl::OkStatus();
  const HfExport target = ExportAt(step);
  EP_ASSIGN_OR_RETURN(const bool is_done, target.IsDone(step, peers_));
  HfExport::Weights mine;
  for (const StateTensor& part : run_.trainer().State()) {
    if (part.kind != StateTensor::Kind::kMaster || part.is_duplicate) continue;
    mine.insert({part.name,
                 {part.block, [this, part] { return run_.trainer().host_copier().Download(part.tensor); }}});
  }
  if (!is_done) EP_RETURN_IF_ERROR(WithContext("--export", target.Write(mine, step, peers_)));
  if (run_.is_first_rank()) {
    Print(is_done ? absl::StrFormat("%s already holds step %d, and is left as it is\n", *settings_.export_dir,
                                    step)
                  : absl::StrFormat("Exported step %d to %s\n", step, *settings_.export_dir));
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
