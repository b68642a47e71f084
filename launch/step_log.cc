#include "launch/step_log.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"

namespace eagerpipe {

absl::Status StepLog::Add(const StepRecord& record, bool is_last) {
  if (!run_.is_first_rank()) return absl::OkStatus();
  const int64_t step = record.progress.step;
  const StepResult& result = record.result;
  const double rate = run_.TokensPerSecond(record.step_ms);
  nlohmann::ordered_json line = {{"step", step},
                                 {"loss", result.loss},
                                 {"grad_norm", result.grad_norm},
                                 {"lr", record.learning_rate},
                                 {"consumed_tokens", record.progress.tokens},
                                 {"step_ms", record.step_ms},
                                 {"tokens_per_s", rate}};
  if (result.redone > 0) line["redone"] = result.redone;
  if (result.skipped) {
    line["skipped"] = true;
    Say(absl::StrFormat("step %d: the loss is %g and the gradient norm %g, so all stages skipped the update",
                        step, result.loss, result.grad_norm));
  }
  smoothed_ms_ = smoothed_ms_ == 0 ? record.step_ms : std::lerp(smoothed_ms_, record.step_ms, 0.2);
  const std::optional<double> mfu = run_.Mfu(rate);
  progress_.Show(absl::StrFormat("step %d/%d  loss %.4f  %s tokens/s%s  %s left", step, steps_, result.loss,
                                 WithCommas(rate), mfu ? absl::StrFormat("  MFU %.1f%%", 100 * *mfu) : "",
                                 FormatDuration(static_cast<double>(steps_ - step) * smoothed_ms_ / 1e3)),
                 is_last);
  if (record.validation_loss) {
    line["val_loss"] = *record.validation_loss;
    Say(absl::StrFormat("step %d: validation loss %.4f", step, *record.validation_loss));
  }
  scalars_.AddMetrics(line);
  return run_.output().AppendMetrics(line);
}

void StepLog::Say(const std::string& line) {
  progress_.End();
  if (run_.is_first_rank()) Print(line + "\n");
}

}  // namespace eagerpipe
