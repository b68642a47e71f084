#include <eagerpipe.h>

#include <utility>

#include "comm/mpi_group.h"
#include "launch/commands/train_command.h"
#include "launch/flags/flag_parser.h"
#include "launch/library/errors.h"
#include "launch/process/start_up.h"
#include "launch/process/stop_request.h"
#include "launch/process/version.h"
#include "runtime/base/status.h"
#include "runtime/report/trace_merge.h"

namespace eagerpipe {
namespace {

void CheckMpiIsRunning() {
  if (!MpiIsRunning())
    throw api::Error("MPI is not running; use a trainer between MPI_Init and MPI_Finalize");
}

std::unique_ptr<Group> GroupOfCaller(MPI_Comm communicator) {
  CheckMpiIsRunning();
  if (communicator == MPI_COMM_NULL)
    throw api::Error("the communicator is MPI_COMM_NULL; make a trainer only on the ranks that train");
  int joins_two_groups = 0;
  MPI_Comm_test_inter(communicator, &joins_two_groups);
  if (joins_two_groups != 0)
    throw api::Error("the communicator joins two groups; make them one with MPI_Intercomm_merge");
  return CreateMpiGroup(communicator);
}

void AddRecord(const StepRecord& record, const Run& run, std::vector<api::StepRecord>& records) {
  records.push_back({.step = record.progress.step,
                     .loss = record.result.loss,
                     .grad_norm = record.result.grad_norm,
                     .lr = record.learning_rate,
                     .consumed_tokens = record.progress.tokens,
                     .skipped = record.result.skipped,
                     .step_ms = record.step_ms,
                     .tokens_per_s = run.TokensPerSecond(record.step_ms)});
  api::StepRecord& added = records.back();
  if (record.validation) {
    added.val_loss = record.validation->loss;
    added.val_loss_by_source = record.validation->loss_by_source;
  }
  if (record.initial_validation) {
    added.initial_val_loss = record.initial_validation->loss;
    added.initial_val_loss_by_source = record.initial_validation->loss_by_source;
  }
  for (const std::optional<StepTiming>& timing : {record.previous_timing, record.timing}) {
    if (!timing) continue;
    records.at(timing->step - records.front().step).breakdown = {timing->compute_ms, timing->exposed_comm_ms,
                                                                 timing->idle_ms, timing->hidden_comm_ms};
  }
}

}  // namespace

// What a trainer holds until it finishes. Between its calls the time is the caller's, so the watchdog rests.
class LibraryRun {
 public:
  LibraryRun(MPI_Comm communicator, const std::vector<std::string>& flags)
      : group_(GroupOfCaller(communicator)),
        settings_(ParseFlags(kTrain, flags, group_->size())),
        peers_(*group_, Seconds(settings_.value_or(Settings()).timeout_s)) {}
  LibraryRun(const LibraryRun&) = delete;
  LibraryRun& operator=(const LibraryRun&) = delete;

  ~LibraryRun() {
    resting_.reset();
    peers_.watchdog().Report("while closing its links");
    loop_.reset();
    StopRequest::ReturnSignals(/*obeyed=*/interrupted_);
  }

  // Gives the output folder.
  absl::StatusOr<std::string> Start() {
    EP_RETURN_IF_ERROR(StartUp(kTrain, settings_, peers_, Glog::kTheCallers));
    const std::string schedule = settings_->schedule.value_or("");
    TakeScheduleFailure(schedule).IgnoreError();  // an earlier run's
    auto loop = StartTrainingLoop(*settings_, peers_);
    if (!loop.ok()) EP_RETURN_IF_ERROR(peers_.Agree(TakeScheduleFailure(schedule)));
    EP_ASSIGN_OR_RETURN(loop_, std::move(loop));
    Run& run = loop_->run();
    std::string folder = peers_.Gather(run.is_first_rank() ? run.output().path() : "", "while starting")[0];
    resting_.emplace(peers_.watchdog());
    return folder;
  }

  bool running() const { return loop_->running(); }

  void Step(std::vector<api::StepRecord>& records) {
    resting_.reset();
    loop_->run().trainer().RestartClock();
    AddRecord(loop_->Step(), loop_->run(), records);
    resting_.emplace(peers_.watchdog());
  }

  api::Ending Finish() {
    resting_.reset();
    const absl::Status status = loop_->Finish();
    interrupted_ = absl::IsCancelled(status);
    if (!interrupted_) ThrowIfError(status);
    return interrupted_ ? api::Ending::kInterrupted : api::Ending::kDone;
  }

 private:
  std::unique_ptr<Group> group_;
  absl::StatusOr<Settings> settings_;
  Peers peers_;
  std::unique_ptr<TrainingLoop> loop_;
  std::optional<Watchdog::Pause> resting_;
  bool interrupted_ = false;
};

namespace api {

class Trainer::State {
 public:
  std::unique_ptr<LibraryRun> run;  // null once finished
  std::filesystem::path output_dir;
  std::vector<StepRecord> records;
};

Trainer::Trainer(MPI_Comm communicator, const std::vector<std::string>& flags)
    : state_(new State{.run = std::make_unique<LibraryRun>(communicator, flags)}) {
  const absl::StatusOr<std::string> folder = state_->run->Start();
  ThrowIfError(folder.status());
  state_->output_dir = *folder;
}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

bool Trainer::running() const { return state_ && state_->run && state_->run->running(); }

StepRecord Trainer::Step() {
  if (!running()) throw Error("the run has no more steps; call Step() only while running() is true");
  CheckMpiIsRunning();
  state_->run->Step(state_->records);
  return state_->records.back();
}

Ending Trainer::Finish() {
  if (!state_ || !state_->run) throw Error("the run is over; call Finish() once");
  CheckMpiIsRunning();
  return std::exchange(state_->run, nullptr)->Finish();
}

const std::vector<StepRecord>& Trainer::records() const { return state_->records; }
const std::filesystem::path& Trainer::output_dir() const { return state_->output_dir; }

void MergeTraces(const std::vector<std::filesystem::path>& output_dirs, const std::filesystem::path& file) {
  ThrowIfError(eagerpipe::MergeTraces(output_dirs, file));
}

std::string Version() { return VersionText(); }

}  // namespace api
}  // namespace eagerpipe
