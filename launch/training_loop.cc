#include "launch/training_loop.h"

#include <algorithm>
#include <cmath>

#include "kernels/device/status.h"

namespace eagerpipe {

absl::Status TrainingLoop::Begin() {
  stops_ = finished();
  if (!stops_) EP_RETURN_IF_ERROR(scalars_.Open(step() + 1));
  profiling_.Start(step());
  LoadNextBatch();
  run_.trainer().RestartClock();
  return data_error_;
}

const StepRecord& TrainingLoop::Step() {
  status_ = TakeStep();
  AnnounceSaves();
  return record_;
}

absl::Status TrainingLoop::End() {
  Announce(monitoring_.Finish());
  SettleTiming();
  logged_.Update(scalars_.Write(/*all=*/true));
  absl::Status status = status_;
  if (status.ok() && skips_in_a_row_ > 0) status = data_error_.ok() ? SkipsError() : data_error_;
  if (status.ok()) status = keeper_.Save(progress_, rate_);
  status.Update(keeper_.WaitForSave());
  AnnounceSaves();
  status.Update(data_error_);
  return status.ok() ? peers_.Agree(logged_, "after the last step") : status;
}

absl::Status TrainingLoop::TakeStep() {
  constexpr int64_t kMostSkipsInARow = 5;
  Trainer& trainer = run_.trainer();
  monitoring_.BeforeStep(step() + 1);
  const double learning_rate = rate_.At(step() + 1);
  StepRecord& record =
      record_ = {.learning_rate = learning_rate, .result = trainer.Step(step() + 1, learning_rate)};
  record.progress = progress_ = {step() + 1, progress_.samples + run_.spec().samples_per_step(),
                                 trainer.updates(), progress_.tokens + run_.spec().tokens_per_step()};
  const bool skipped = record.result.skipped;
  skips_in_a_row_ = skipped ? skips_in_a_row_ + 1 : 0;

  // The ranks confer, read the next batch and break the step before down while the device updates the
  // weights.
  const absl::StatusOr<Keeper::Requests> requests = keeper_.Poll(step());
  if (requests.ok()) stop_reason_ = requests->stop_reason;
  exit_is_due_ |= stop_reason_ || IsDue(settings_.exit_interval);
  save_is_due_ |= IsDue(settings_.save_interval) || (requests.ok() && requests->save);
  stops_ = finished() || (exit_is_due_ && !skipped) || skips_in_a_row_ == kMostSkipsInARow || !requests.ok();
  const bool saves = save_is_due_ && !skipped;
  const bool evaluates = run_.spec().evaluates && (finished() || IsDue(settings_.eval_interval));
  if (!evaluates) LoadNextBatch();
  SettleTiming();
  record.previous_timing = timing_;
  logged_.Update(scalars_.Write(/*all=*/false));
  const Activity& activity = trainer.FinishStep();
  run_.profiler().Add(step(), 0, activity);
  record.step_ms = activity.step_ms;
  Announce(monitoring_.AfterStep(step(), saves));

  if (evaluates) {
    const absl::StatusOr<double> loss = run_.ValidationLoss(step());
    if (loss.ok()) record.validation_loss = *loss;
    data_error_.Update(loss.status());
    LoadNextBatch();
    trainer.RestartClock();
  }
  logged_.Update(log_.Add(record, stops_));
  if (stops_ || profiling_.TraceEndsAt(step())) {
    SettleTiming();
    record.timing = timing_;
    if (!stops_) profiling_.WriteInBackground();
    trainer.RestartClock();
  }
  EP_RETURN_IF_ERROR(requests.status());
  if (!saves) return absl::OkStatus();
  save_is_due_ = false;
  EP_RETURN_IF_ERROR(keeper_.Save(progress_, rate_));
  trainer.RestartClock();
  return absl::OkStatus();
}

void TrainingLoop::LoadNextBatch() {
  if (!stops_) data_error_.Update(run_.LoadBatch(step() + 1, progress_.samples, logged_));
}

void TrainingLoop::SettleTiming() {
  const std::optional<StepTiming> timing = run_.profiler().Settle();
  if (!timing) return;
  timing_ = timing;
  scalars_.AddTiming(*timing);
  profiling_.Keep();
}

absl::Status TrainingLoop::SkipsError() const {
  const StepResult& last = record_.result;
  return Invalid("%s in %s, up to step %d; lower --lr, or check the weights%s",
                 std::isfinite(last.loss) && std::isfinite(last.grad_norm)
                     ? "no FP8 scales fitted"
                     : "the loss or the gradients were not finite",
                 skips_in_a_row_ == 1 ? "the last step" : absl::StrCat(skips_in_a_row_, " steps in a row"),
                 step(), settings_.save ? ". No skipped step was saved" : "");
}

void TrainingLoop::Announce(const absl::StatusOr<std::vector<std::string>>& lines) {
  data_error_.Update(lines.status());
  for (const std::string& line : lines.value_or(std::vector<std::string>())) log_.Say(line);
}

void TrainingLoop::AnnounceSaves() {
  for (; announced_saves_ < keeper_.saves().size(); ++announced_saves_) {
    const SaveReport& save = keeper_.saves()[announced_saves_];
    std::string line = absl::StrFormat("Saved step %d as %s; training paused for %.0f ms", save.step,
                                       keeper_.CheckpointOf(save.step), save.copy_ms + save.waited_ms);
    if (save.waited_ms > std::max(save.copy_ms, 100.0))
      absl::StrAppend(&line, ", mostly for the save before it: raise --save-interval");
    log_.Say(line);
  }
}

}  // namespace eagerpipe
