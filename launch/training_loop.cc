#include "launch/training_loop.h"

#include <algorithm>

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

const StepRecord& TrainingLoop::Step(const LearningRate& rate) {
  status_ = TakeStep(rate.At(step() + 1));
  AnnounceSaves();
  return record_;
}

absl::Status TrainingLoop::End() {
  Announce(monitoring_.Finish());
  SettleTiming();
  logged_.Update(scalars_.Write(/*all=*/true));
  absl::Status status = status_;
  if (status.ok()) status = keeper_.Save(progress_);
  status.Update(keeper_.WaitForSave());
  AnnounceSaves();
  status.Update(data_error_);
  return status.ok() ? peers_.Agree(logged_, "after the last step") : status;
}

absl::Status TrainingLoop::TakeStep(double learning_rate) {
  Trainer& trainer = run_.trainer();
  monitoring_.BeforeStep(step() + 1);
  StepRecord& record =
      record_ = {.learning_rate = learning_rate, .result = trainer.Step(step() + 1, learning_rate)};
  record.progress =
      progress_ = {step() + 1, progress_.samples + run_.spec().samples_per_step(), trainer.updates()};

  // The ranks confer, read the next batch and break the step before down while the device updates the
  // weights.
  const absl::StatusOr<std::optional<std::string>> request = keeper_.Poll(step());
  stop_reason_ = request.value_or(std::nullopt);
  stops_ = finished() || stop_reason_ || IsDue(settings_.exit_interval) || !request.ok();
  const bool evaluates = run_.spec().evaluates && (finished() || IsDue(settings_.eval_interval));
  if (!evaluates) LoadNextBatch();
  SettleTiming();
  record.previous_timing = timing_;
  logged_.Update(scalars_.Write(/*all=*/false));
  const Activity& activity = trainer.FinishStep();
  run_.profiler().Add(step(), 0, activity);
  record.step_ms = activity.step_ms;
  Announce(monitoring_.AfterStep(step()));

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
  EP_RETURN_IF_ERROR(request.status());
  EP_RETURN_IF_ERROR(CheckSkips(record.result.skipped));
  if (!IsDue(settings_.save_interval)) return absl::OkStatus();
  EP_RETURN_IF_ERROR(keeper_.Save(progress_));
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

absl::Status TrainingLoop::CheckSkips(bool skipped) {
  constexpr int64_t kMostSkipsInARow = 5;
  skips_in_a_row_ = skipped ? skips_in_a_row_ + 1 : 0;
  if (skips_in_a_row_ < std::min(kMostSkipsInARow, steps_)) return absl::OkStatus();
  return Invalid(
      "the loss or the gradients were not finite in %d steps in a row, up to step %d; lower --lr, or check "
      "the "
      "weights",
      skips_in_a_row_, step());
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
