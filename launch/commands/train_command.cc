#include "launch/commands/train_command.h"

#include <utility>

#include "launch/commands/commands.h"
#include "launch/commands/open_run.h"
#include "launch/console/training_console.h"
#include "launch/flags/flag_parser.h"
#include "launch/flags/resolve.h"
#include "launch/flags/run_options.h"
#include "launch/flags/saved_flags.h"
#include "launch/process/same_run.h"
#include "launch/process/stop_request.h"
#include "launch/process/world.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

absl::Status CheckSavingFlags(const Settings& settings) {
  for (const char* flag : {"save-interval", "save-interval-mins", "exit-duration-in-mins"}) {
    if (!settings.save && settings.given.contains(flag))
      return Invalid("--%s needs --save, a folder for the checkpoints", flag);
  }
  if (settings.export_dtype && !settings.export_dir && !settings.export_adapter)
    return Invalid("--export-dtype needs --export, a folder for the model");
  return absl::OkStatus();
}

absl::StatusOr<SaveFolder> ClaimSaveFolder(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(SaveFolder folder, SaveFolder::Claim(*settings.save, LockPatience(settings), peers));
  EP_RETURN_IF_ERROR(peers.Agree(
      PathExists(folder.path() / kManifestFile)
          ? Invalid("%s is one checkpoint; give the folder that holds it, or a new one", *settings.save)
          : absl::OkStatus()));
  return folder;
}

// For a run that has found no checkpoint.
absl::Status CheckPhaseHasWeights(const Settings& settings) {
  if (settings.reset_data) return Invalid("--reset-data needs a checkpoint in --load");
  if (!settings.finetune) return absl::OkStatus();
  if (settings.model) {
    const absl::StatusOr<ModelSource> model = ResolveModel(settings);
    EP_RETURN_IF_ERROR(WithContext("--finetune needs weights", model.status()));
    if (model->folder) return absl::OkStatus();
  }
  return Invalid(
      "--finetune needs weights: a checkpoint in --load, or a Hugging Face folder or hub name in --model");
}

// A run that continues takes some flags from its checkpoint; see `InheritFlags`.
absl::StatusOr<Resume> FindCheckpoint(Settings& settings, Peers& peers) {
  EP_RETURN_IF_ERROR(NotBoth(settings.finetune, "finetune", settings.reset_data, "reset-data"));
  EP_ASSIGN_OR_RETURN(
      Resume resume,
      Resume::Find({settings.load, settings.save, settings.finetune, settings.reset_data}, peers));
  EP_RETURN_IF_ERROR(peers.Agree(resume.found() ? absl::OkStatus() : CheckPhaseHasWeights(settings)));
  if (resume.continues()) {
    InheritFlags(resume.manifest().settings, settings);
    EP_RETURN_IF_ERROR(CheckSameSettings(kTrain, settings, peers));
  }
  return resume;
}

const char* HowToStop() {
  return StartedByLauncher()
             ? "To stop safely, send SIGUSR1 to the launcher or a rank; after Ctrl-C or SIGTERM, a "
               "bare mpirun does not wait for the save"
             : "To stop safely, press Ctrl-C, or send SIGTERM or SIGUSR1";
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrainingLoop>> StartTrainingLoop(Settings settings, Peers& peers) {
  EP_RETURN_IF_ERROR(peers.Agree(CheckSavingFlags(settings)));
  std::shared_ptr<StopRequest> stop_request;
  std::optional<SaveFolder> save_folder;
  if (settings.save) {
    stop_request = std::make_shared<StopRequest>(settings.exit_duration_in_mins);
    absl::StatusOr<SaveFolder> claimed = ClaimSaveFolder(settings, peers);
    EP_RETURN_IF_ERROR(WithContext("--save", claimed.status()));
    save_folder = *std::move(claimed);
  }
  EP_ASSIGN_OR_RETURN(Resume resume, FindCheckpoint(settings, peers));

  auto console = std::make_unique<TrainingConsole>(peers.rank());
  if (settings.log_interval) console->LogEvery(*settings.log_interval, resume.start().step);
  EP_ASSIGN_OR_RETURN(Cluster cluster, JoinCluster(settings, peers));
  EP_ASSIGN_OR_RETURN(RunInputs inputs, OpenInputs(kTrain, settings, resume.model(), cluster, peers));
  if (HasExperts(inputs.spec.model)) {  // so that the records and the checkpoints hold the defaults too
    settings.moe_aux_loss_coeff = inputs.spec.balancing.aux_loss_coeff;
    settings.moe_router_bias_update_rate = inputs.spec.balancing.bias_update_rate;
  }
  RunOptions run_options = RunOptionsOf(kTrain, settings, inputs.spec);
  EP_ASSIGN_OR_RETURN(std::unique_ptr<Run> run, Run::Create(std::move(cluster), std::move(inputs),
                                                            std::move(run_options), peers, *console));

  TrainingOptions options = TrainingOptionsOf(settings);
  if (stop_request) {
    options.stop_reason = [stop_request, rank = peers.rank()] { return stop_request->Reason(rank); };
    options.how_to_stop = HowToStop();
  }
  auto loop = std::make_unique<TrainingLoop>(std::move(options), std::move(run), std::move(resume),
                                             std::move(save_folder), std::move(console));
  EP_RETURN_IF_ERROR(loop->Start());
  return loop;
}

absl::Status TrainCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(const std::unique_ptr<TrainingLoop> loop, StartTrainingLoop(settings, peers));
  while (loop->running()) loop->Step();
  return loop->Finish();
}

}  // namespace eagerpipe
