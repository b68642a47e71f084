#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/data_options.h"
#include "launch/resolve.h"
#include "launch/run.h"

namespace eagerpipe {
namespace {

constexpr int kMostSkipsInARow = 5;

// Rank 0's record of each step: a line of metrics.jsonl, and the progress line.
class StepLog {
 public:
  StepLog(Run& run, int64_t steps) : run_(run), steps_(steps) {}

  absl::Status Add(int64_t step, double learning_rate, const StepResult& result, double step_ms) {
    const double rate = run_.TokensPerSecond(step_ms);
    nlohmann::ordered_json line = {{"step", step},
                                   {"loss", result.loss},
                                   {"grad_norm", result.grad_norm},
                                   {"lr", learning_rate},
                                   {"consumed_tokens", step * run_.spec().tokens_per_step()},
                                   {"step_ms", step_ms},
                                   {"tokens_per_s", rate}};
    if (result.skipped) {
      line["skipped"] = true;
      progress_.End();
      Print(absl::StrFormat(
          "step %d: the loss is %g and the gradient norm %g, so all stages skipped the update\n", step,
          result.loss, result.grad_norm));
    }
    smoothed_ms_ = smoothed_ms_ == 0 ? step_ms : std::lerp(smoothed_ms_, step_ms, 0.2);
    const std::optional<double> mfu = run_.Mfu(rate);
    progress_.Show(absl::StrFormat("step %d/%d  loss %.4f  %s tokens/s%s  %s left", step, steps_, result.loss,
                                   WithCommas(rate), mfu ? absl::StrFormat("  MFU %.1f%%", 100 * *mfu) : "",
                                   FormatDuration(static_cast<double>(steps_ - step) * smoothed_ms_ / 1e3)),
                   step == steps_);
    return run_.output().AppendMetrics(line);
  }

 private:
  Run& run_;
  int64_t steps_;
  double smoothed_ms_ = 0;
  ProgressLine progress_;
};

// Returns this rank's timing of each step.
absl::StatusOr<std::vector<StepTiming>> TrainSteps(Run& run, Peers& peers, int64_t steps,
                                                   const LearningRate& rate) {
  StepLog log(run, steps);
  std::vector<StepTiming> timings;
  absl::Status logged;
  int64_t skips_in_a_row = 0;
  EP_RETURN_IF_ERROR(run.LoadBatch(1));
  run.trainer().RestartClock();
  for (int64_t step = 1; step <= steps; ++step) {
    const StepResult result = run.trainer().Step(step, rate.At(step));
    // The next batch is read while the device updates the weights.
    const absl::Status loaded = step < steps ? run.LoadBatch(step + 1, logged) : absl::OkStatus();
    timings.push_back(run.trainer().FinishStep());
    if (run.is_first_rank()) logged.Update(log.Add(step, rate.At(step), result, timings.back().step_ms));
    EP_RETURN_IF_ERROR(loaded);
    skips_in_a_row = result.skipped ? skips_in_a_row + 1 : 0;
    if (skips_in_a_row == std::min<int64_t>(kMostSkipsInARow, steps)) {
      return Invalid(
          "the loss or the gradients were not finite in %d steps in a row, up to step %d; lower --lr, or "
          "check the weights",
          skips_in_a_row, step);
    }
  }
  EP_RETURN_IF_ERROR(peers.Agree(logged, "after the last step"));
  return timings;
}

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

absl::Status TrainCommand(const Settings& settings, Peers& peers) {
  Run run(kTrain, settings, peers);
  EP_RETURN_IF_ERROR(run.Prepare());
  EP_ASSIGN_OR_RETURN(const int64_t steps, ResolveSteps(settings, run.spec(), run.dataset()));
  EP_ASSIGN_OR_RETURN(const LearningRate rate, ResolveLearningRate(settings, steps));
  EP_RETURN_IF_ERROR(run.Start());
  EP_ASSIGN_OR_RETURN(std::vector<StepTiming> timings, TrainSteps(run, peers, steps, rate));

  timings.erase(timings.begin(), timings.begin() + std::min<int64_t>(2, steps / 2));  // the warm-up
  const std::vector<RankReport> reports = run.GatherReports(timings, 0);
  const double step_ms = reports[0].timing.step_ms, tokens_per_s = run.TokensPerSecond(step_ms);
  nlohmann::ordered_json summary = {
      {"settings", run.SettingsJson()}, {"step_ms", step_ms}, {"tokens_per_s", tokens_per_s}};
  summary["settings"]["train_iters"] = steps;
  if (const std::optional<double> mfu = run.Mfu(tokens_per_s)) summary["mfu"] = *mfu;
  summary["ranks"] = run.RanksJson(reports);
  if (run.is_first_rank()) {
    Print(absl::StrFormat("\n%s\nMedian step: %.1f ms, %s tokens/s\n", RankTable(reports), step_ms,
                          WithCommas(tokens_per_s)));
  }
  return run.WriteJson("summary.json", summary);
}

}  // namespace eagerpipe
