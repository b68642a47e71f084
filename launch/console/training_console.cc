#include "launch/console/training_console.h"

#include <cmath>
#include <set>

#include "absl/strings/str_format.h"
#include "launch/console/describe.h"
#include "runtime/base/text.h"
#include "runtime/train/metrics_log.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {
namespace {

std::string RankTable(const std::vector<RankReport>& reports) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "step ms", "compute", "exposed comm", "idle", "hidden comm", "peak memory"}};
  for (const RankReport& report : reports) {
    const StepTiming& timing = report.timing;
    std::vector<std::string> row = {absl::StrCat(rows.size() - 1)};
    for (const double ms :
         {timing.step_ms, timing.compute_ms, timing.exposed_comm_ms, timing.idle_ms, timing.hidden_comm_ms}) {
      row.push_back(absl::StrFormat("%.1f", ms));
    }
    row.push_back(FormatBytes(report.peak_memory_bytes));
    rows.push_back(std::move(row));
  }
  return FormatTable(rows);
}

}  // namespace

void TrainingConsole::Print(const std::string& text) {
  progress_.End();
  if (prints_) eagerpipe::Print(text);
}

void TrainingConsole::Warn(const std::vector<std::string>& warnings) {
  static std::set<std::string> printed;
  for (const std::string& warning : warnings) {
    if (warns_ && printed.insert(warning).second) absl::FPrintF(stderr, "Warning: %s\n", warning);
  }
}

void TrainingConsole::ShowStartUp(const Run& run, bool loads_checkpoint) {
  if (prints_) Print(StartUpText(run, loads_checkpoint));
}

void TrainingConsole::ShowStep(const Run& run, const StepRecord& record, int64_t last_step, bool stops) {
  if (!prints_) return;
  const int64_t step = record.progress.step;
  const StepResult& result = record.result;
  if (result.skipped) {
    Print(absl::StrFormat(
        "step %d: the loss is %g and the gradient norm %g, so all stages skipped the update\n", step,
        result.loss, result.grad_norm));
  }
  smoothed_ms_ = smoothed_ms_ == 0 ? record.step_ms : std::lerp(smoothed_ms_, record.step_ms, 0.2);
  const double rate = run.TokensPerSecond(record.step_ms);
  const std::optional<double> mfu = run.Mfu(rate);
  progress_.Show(absl::StrFormat("step %d/%d  loss %.4f  grad norm %.3g  lr %.2e  %s tokens/s%s  %s left",
                                 step, last_step, result.loss, result.grad_norm, record.learning_rate,
                                 WithCommas(rate), mfu ? absl::StrFormat("  MFU %.1f%%", 100 * *mfu) : "",
                                 FormatDuration(static_cast<double>(last_step - step) * smoothed_ms_ / 1e3)),
                 stops);
}

void TrainingConsole::ShowValidation(const std::string& when, const Validation& validation) {
  std::string text = absl::StrFormat("%s: validation loss %.4f\n", when, validation.loss);
  for (const auto& [source, loss] : validation.loss_by_source)
    absl::StrAppendFormat(&text, "  %.4f on %s\n", loss, source);
  Print(text);
}

void TrainingConsole::ShowSamplesDone(int64_t done, int64_t samples, double elapsed_ms) {
  if (!prints_) return;
  const double left_ms = elapsed_ms * static_cast<double>(samples - done) / static_cast<double>(done);
  progress_.Show(absl::StrFormat("sample %d/%d  %s left", done, samples, FormatDuration(left_ms / 1e3)),
                 done == samples);
}

void TrainingConsole::ShowSummary(const Run& run, const RunSummary& summary) {
  if (!prints_) return;
  const double step_ms = summary.ranks[0].timing.step_ms;
  Print(absl::StrFormat("\n%s\nMedian step: %.1f ms, %s tokens/s\n", RankTable(summary.ranks), step_ms,
                        WithCommas(run.TokensPerSecond(step_ms))));
  Print(Wrap(absl::StrCat(summary.diagnosis.at("findings").at(0).at("headline").get<std::string>(), ". ",
                          summary.diagnosis.at("advice").get<std::string>()),
             0));
  if (summary.report) Print("Report: " + summary.report->string() + "\n");
}

}  // namespace eagerpipe
