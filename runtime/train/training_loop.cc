#include "runtime/train/training_loop.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {

TrainingLoop::TrainingLoop(TrainingOptions options, std::unique_ptr<Run> run, Resume resume,
                           std::optional<SaveFolder> save_folder, std::unique_ptr<Console> console)
    : options_(std::move(options)),
      console_(std::move(console)),
      run_(std::move(run)),
      peers_(run_->peers()),
      resume_(std::move(resume)),
      checkpointer_(options_.checkpoints, std::move(save_folder), resume_, *run_),
      monitoring_(options_.monitor_file, *run_, *console_),
      profiling_(options_.profiling, *run_),
      metrics_(*run_) {}

absl::Status TrainingLoop::Start() {
  // Whatever can be refused is refused before the slow part.
  EP_RETURN_IF_ERROR(peers_.Agree(resume_.CheckFits(*run_)));
  EP_RETURN_IF_ERROR(checkpointer_.Prepare(*console_));
  EP_ASSIGN_OR_RETURN(horizon_, options_.find_horizon(resume_, *run_));
  EP_RETURN_IF_ERROR(CheckEnding());
  EP_RETURN_IF_ERROR(profiling_.CheckSteps(horizon_.last_step));
  EP_RETURN_IF_ERROR(monitoring_.Prepare());

  console_->ShowStartUp(*run_, /*loads_checkpoint=*/resume_.found());
  EP_RETURN_IF_ERROR(run_->Start(/*loads_checkpoint=*/resume_.found()));
  EP_RETURN_IF_ERROR(LoadState());
  EP_RETURN_IF_ERROR(monitoring_.Start(step()));
  EP_ASSIGN_OR_RETURN(horizon_, options_.find_horizon(resume_, *run_));
  console_->Print(NotesOnSteps());

  stops_ = finished();
  if (!stops_) EP_RETURN_IF_ERROR(metrics_.Open(step() + 1));
  // A run that goes on in its data has this loss already.
  if (!stops_ && run_->spec().evaluates && progress_.samples == 0) {
    const std::string when = absl::StrCat("before step ", step() + 1);
    EP_ASSIGN_OR_RETURN(initial_validation_, ValidateNow(when));
    console_->ShowValidation(when, *initial_validation_);
  }
  profiling_.Start(step());
  LoadNextBatch();
  run_->trainer().RestartClock();
  return run_error_;
}

const StepRecord& TrainingLoop::Step() {
  constexpr int64_t kMostSkipsInARow = 5;
  Trainer& trainer = run_->trainer();
  const RunSpec& spec = run_->spec();

  // Forward and backward. The optimizer's update is enqueued, and not waited for.
  monitoring_.BeforeStep(step() + 1);
  const double learning_rate = horizon_.rate.At(step() + 1);
  record_ = {.learning_rate = learning_rate, .result = trainer.Step(step() + 1, learning_rate)};
  record_.initial_validation = std::exchange(initial_validation_, std::nullopt);
  record_.progress = progress_ = {step() + 1, progress_.samples + spec.samples_per_step(), trainer.updates(),
                                  progress_.tokens + spec.tokens_per_step()};
  record_.is_last = finished();
  const bool skipped = record_.result.skipped;
  skips_in_a_row_ = skipped ? skips_in_a_row_ + 1 : 0;

  // While the device updates the weights, the hosts decide what follows, read the next batch, and work out
  // the previous step's timing.
  save_error_ = PollRequests();
  exit_is_due_ |= stop_reason_ || IsDue(options_.exit_interval);
  save_is_due_ |= IsDue(options_.save_interval);
  stops_ =
      finished() || (exit_is_due_ && !skipped) || skips_in_a_row_ == kMostSkipsInARow || !save_error_.ok();
  const bool saves = save_is_due_ && !skipped;
  const bool evaluates = spec.evaluates && (finished() || IsDue(options_.eval_interval));
  if (!evaluates) LoadNextBatch();
  SettleTiming();
  record_.previous_timing = timing_;
  log_error_.Update(metrics_.WriteScalars(/*all=*/false));

  const Activity& activity = trainer.FinishStep();
  run_->profiler().Add(step(), 0, activity);
  record_.step_ms = activity.step_ms;
  run_error_.Update(monitoring_.AfterStep(step(), saves));

  // What follows pauses training, so it restarts the clock: no step's time includes it.
  if (evaluates) Evaluate();
  console_->ShowStep(*run_, record_, horizon_.last_step, stops_);
  if (record_.validation) console_->ShowValidation(absl::StrCat("step ", step()), *record_.validation);
  log_error_.Update(metrics_.AddStep(record_));
  if (stops_ || profiling_.TraceEndsAt(step())) {
    SettleTiming();
    record_.timing = timing_;
    if (!stops_) profiling_.WriteInBackground();
    trainer.RestartClock();
  }
  if (saves && save_error_.ok()) {
    save_is_due_ = false;
    save_error_ = checkpointer_.Save(progress_, horizon_.rate);
    trainer.RestartClock();
  }
  AnnounceSaves();
  return record_;
}

absl::Status TrainingLoop::Finish() {
  run_error_.Update(monitoring_.Finish());
  SettleTiming();
  log_error_.Update(metrics_.WriteScalars(/*all=*/true));

  absl::Status status = SaveLastStep();
  status.Update(run_error_);
  if (status.ok()) status = peers_.Agree(log_error_, "after the last step");
  if (status.ok() && finished()) status = checkpointer_.Export(step(), *console_);
  if (run_->profiler().has_steps()) status.Update(Summarize());
  return status.ok() && !finished() && !running() ? ReportEarlyStop() : status;
}

absl::Status TrainingLoop::CheckEnding() {
  const int64_t start = resume_.start().step, last_step = horizon_.last_step;
  if (options_.last_step_is_given && resume_.resets_data() && last_step <= start) {
    return Invalid(
        "--reset-data goes on after step %d, and --train-iters %d counts the steps of all phases; raise it",
        start, last_step);
  }
  if (checkpointer_.folder() || start >= last_step) return absl::OkStatus();
  const bool exports = options_.checkpoints.exports();
  const int64_t stop = RoundUp(start + 1, options_.exit_interval.value_or(last_step));
  if (exports && stop < last_step) {
    return Invalid(
        "--exit-interval would stop the run at step %d of %d, before --export, and keep nothing; add --save, "
        "or lower --train-iters",
        stop, last_step);
  }
  if (!exports && (run_->inputs().model.folder || resume_.found()))
    console_->Warn({"without --save or --export, the weights that this run trains are not kept"});
  return absl::OkStatus();
}

absl::Status TrainingLoop::LoadState() {
  const Watchdog::Pause pause(peers_.watchdog());  // all of this waits for disks, or pins much memory
  EP_RETURN_IF_ERROR(resume_.Restore(*run_));
  progress_ = resume_.start();
  console_->Print(resume_.Report(*run_, options_.checkpoints.flags) + SavingNote());
  EP_RETURN_IF_ERROR(checkpointer_.Start());
  return run_->OpenOutput(checkpointer_.lineage(), *console_);
}

std::string TrainingLoop::SavingNote() const {
  if (!checkpointer_.folder()) return "";
  std::string text = "Saving to " + checkpointer_.folder()->path().string();
  if (options_.save_interval) absl::StrAppend(&text, " every ", *options_.save_interval, " steps,");
  if (options_.save_interval_mins)
    absl::StrAppendFormat(&text, " every %g minutes,", *options_.save_interval_mins);
  return absl::StrCat(text, " and at the end. ", options_.how_to_stop, "\n");
}

// What the user may not expect of the steps ahead.
std::string TrainingLoop::NotesOnSteps() const {
  const auto& [last_step, rate] = horizon_;
  if (finished())
    return absl::StrFormat("Nothing to train: the run ends at step %d; raise --train-iters for more\n",
                           last_step);
  std::string text;
  const int64_t epoch = run_->dataset().samples_per_epoch(),
                samples = progress_.samples + (last_step - step()) * run_->spec().samples_per_step();
  const double passes = static_cast<double>(samples) / static_cast<double>(std::max<int64_t>(epoch, 1));
  if (epoch > 0 && passes > 1.01 * options_.epochs) {
    absl::StrAppendFormat(&text, "The run takes %d samples in whole steps: %.3g passes over the data's %d\n",
                          samples, passes, epoch);
  }
  if (step() > 0) {
    absl::StrAppendFormat(&text, "The rate goes from %.3g at step %d to %.3g at step %d\n",
                          rate.At(step() + 1), step() + 1, rate.At(last_step), last_step);
  }
  return text;
}

// Signals and clocks differ from rank to rank, so the ranks all-gather them, and all obey any one's. Each
// sends "+" if the time between saves is up or else "-", and then its reason to stop.
absl::Status TrainingLoop::PollRequests() {
  if (!checkpointer_.folder()) return absl::OkStatus();
  EP_RETURN_IF_ERROR(checkpointer_.Poll());
  const std::optional<double>& minutes = options_.save_interval_mins;
  const bool is_time = minutes && checkpointer_.MinutesSinceSave() >= *minutes;
  const std::string mine = (is_time ? "+" : "-") + options_.stop_reason();
  stop_reason_.reset();
  for (const std::string& theirs : peers_.Gather(mine, absl::StrCat("after step ", step()))) {
    save_is_due_ |= theirs[0] == '+';
    if (theirs.size() > 1 && !stop_reason_) stop_reason_ = theirs.substr(1);
  }
  return absl::OkStatus();
}

void TrainingLoop::LoadNextBatch() {
  if (!stops_) run_error_.Update(run_->LoadBatch(step() + 1, progress_.samples, log_error_));
}

void TrainingLoop::SettleTiming() {
  const std::optional<StepTiming> timing = run_->profiler().Settle();
  if (!timing) return;
  timing_ = timing;
  metrics_.AddTiming(*timing);
  profiling_.Keep();
}

absl::StatusOr<Validation> TrainingLoop::ValidateNow(const std::string& when) {
  return Validate(*run_, *run_->inputs().validation,
                  run_->options().eval_batches * run_->spec().samples_per_step(), when + ", evaluating");
}

// Evaluation overwrites the trainer's batch, so the next one is read only after it.
void TrainingLoop::Evaluate() {
  const absl::StatusOr<Validation> validation = ValidateNow(absl::StrCat("after step ", step()));
  if (validation.ok()) record_.validation = *validation;
  run_error_.Update(validation.status());
  LoadNextBatch();
  run_->trainer().RestartClock();
}

void TrainingLoop::AnnounceSaves() {
  for (; announced_saves_ < checkpointer_.saves().size(); ++announced_saves_) {
    const SaveReport& save = checkpointer_.saves()[announced_saves_];
    const bool mostly_waited = save.waited_ms > std::max(save.copy_ms, 100.0);
    console_->Print(
        absl::StrFormat("Saved step %d as %s; training paused for %.0f ms%s\n", save.step,
                        checkpointer_.folder()->Finished(save.step).string(), save.copy_ms + save.waited_ms,
                        mostly_waited ? ", mostly for the save before it: raise --save-interval" : ""));
  }
}

// Returns once every save that was started is on the disk.
absl::Status TrainingLoop::SaveLastStep() {
  absl::Status status = save_error_;
  if (status.ok() && skips_in_a_row_ > 0) status = run_error_.ok() ? SkippedStepsError() : run_error_;
  if (status.ok()) status = checkpointer_.Save(progress_, horizon_.rate);
  status.Update(checkpointer_.WaitForSave());
  AnnounceSaves();
  return status;
}

absl::Status TrainingLoop::SkippedStepsError() const {
  const StepResult& last = record_.result;
  return Invalid("%s in %s, up to step %d; lower --lr, or check the weights%s",
                 std::isfinite(last.loss) && std::isfinite(last.grad_norm)
                     ? "no FP8 scales fitted"
                     : "the loss or the gradients were not finite",
                 skips_in_a_row_ == 1 ? "the last step" : absl::StrCat(skips_in_a_row_, " steps in a row"),
                 step(), checkpointer_.folder() ? ". No skipped step was saved" : "");
}

absl::Status TrainingLoop::Summarize() {
  RunSummary summary{.ranks = GatherReports(*run_, 0, kWarmUpSteps)};
  absl::Status status = profiling_.Finish(summary.ranks, summary.diagnosis);
  if (status.ok() && run_->is_first_rank()) summary.report = run_->output().path() / kReportFile;
  console_->ShowSummary(*run_, summary);

  const double step_ms = summary.ranks[0].timing.step_ms, tokens_per_s = run_->TokensPerSecond(step_ms);
  nlohmann::ordered_json json = {{"settings", SettingsJson(*run_)},
                                 {"last_step", step()},
                                 {"step_ms", step_ms},
                                 {"tokens_per_s", tokens_per_s}};
  json["settings"]["train_iters"] = horizon_.last_step;
  if (const std::optional<double> mfu = run_->Mfu(tokens_per_s)) json["mfu"] = *mfu;
  if (record_.validation) record_.validation->AddTo(json);
  json["diagnosis"] = summary.diagnosis;
  json["ranks"] = RanksJson(*run_, summary.ranks);
  for (const SaveReport& save : checkpointer_.saves()) {
    json["saves"].push_back({{"step", save.step},
                             {"waited_ms", save.waited_ms},
                             {"copy_ms", save.copy_ms},
                             {"write_ms", save.write_ms}});
  }
  status.Update(run_->WriteJson("summary.json", json));
  return status;
}

absl::Status TrainingLoop::ReportEarlyStop() {
  const std::optional<SaveFolder>& folder = checkpointer_.folder();
  const std::string stopped = absl::StrFormat(
      "stopped after step %d of %d by %s; %s", step(), horizon_.last_step,
      stop_reason_.value_or("--exit-interval"),
      folder ? "continue with --load " + ShellQuoted(folder->path()) : "without --save, nothing was kept");
  if (stop_reason_) return absl::CancelledError(stopped);
  console_->Print("The run " + stopped + "\n");
  return absl::OkStatus();
}

}  // namespace eagerpipe
