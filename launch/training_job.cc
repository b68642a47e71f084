#include "launch/training_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/data_options.h"
#include "launch/rate_options.h"
#include "runtime/shell_quote.h"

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

absl::Status Summarize(Run& run, const Keeper& keeper, Profiling& profiling, const TrainingLoop& loop,
                       int64_t steps) {
  const std::vector<RankReport> reports = run.GatherReports(0, kWarmUpSteps);
  nlohmann::ordered_json diagnosis;
  absl::Status status = profiling.Finish(reports, diagnosis);
  const double step_ms = reports[0].timing.step_ms, tokens_per_s = run.TokensPerSecond(step_ms);
  nlohmann::ordered_json summary = {{"settings", run.SettingsJson()},
                                    {"last_step", loop.step()},
                                    {"step_ms", step_ms},
                                    {"tokens_per_s", tokens_per_s}};
  summary["settings"]["train_iters"] = steps;
  if (const std::optional<double> mfu = run.Mfu(tokens_per_s)) summary["mfu"] = *mfu;
  summary["diagnosis"] = diagnosis;
  summary["ranks"] = run.RanksJson(reports);
  for (const SaveReport& save : keeper.saves()) {
    summary["saves"].push_back({{"step", save.step},
                                {"waited_ms", save.waited_ms},
                                {"copy_ms", save.copy_ms},
                                {"write_ms", save.write_ms}});
  }
  if (run.is_first_rank()) {
    Print(absl::StrFormat("\n%s\nMedian step: %.1f ms, %s tokens/s\n", RankTable(reports), step_ms,
                          WithCommas(tokens_per_s)));
    Print(Wrap(absl::StrCat(diagnosis["findings"][0]["headline"].get<std::string>(), ". ",
                            diagnosis["advice"].get<std::string>()),
               0));
    if (status.ok()) Print("Report: " + (run.output().path() / kReportFile).string() + "\n");
  }
  status.Update(run.WriteJson("summary.json", summary));
  return status;
}

// What the user may not expect of the steps from `start` to `last_step`.
std::string NotesOnSteps(const Settings& settings, const Run& run, const Progress& start, int64_t last_step,
                         const LearningRate& rate) {
  if (start.step >= last_step)
    return absl::StrFormat("Nothing to train: the run ends at step %d; raise --train-iters for more\n",
                           last_step);
  std::string text;
  const int64_t epoch = run.dataset().samples_per_epoch(),
                samples = start.samples + (last_step - start.step) * run.spec().samples_per_step();
  const double passes = static_cast<double>(samples) / static_cast<double>(std::max<int64_t>(epoch, 1));
  if (epoch > 0 && passes > 1.01 * settings.epochs.value_or(1)) {
    absl::StrAppendFormat(&text, "The run takes %d samples in whole steps: %.3g passes over the data's %d\n",
                          samples, passes, epoch);
  }
  if (start.step > 0) {
    absl::StrAppendFormat(&text, "The rate goes from %.3g at step %d to %.3g at step %d\n",
                          rate.At(start.step + 1), start.step + 1, rate.At(last_step), last_step);
  }
  return text;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrainingJob>> TrainingJob::Start(const Settings& given, Peers& peers) {
  std::unique_ptr<TrainingJob> job(new TrainingJob(given, peers));
  const Settings& settings = job->settings_;
  Run& run = job->run_;
  Keeper& keeper = job->keeper_;
  EP_RETURN_IF_ERROR(keeper.Prepare());
  const auto resolve_rate = [&]() -> absl::StatusOr<LearningRate> {
    EP_ASSIGN_OR_RETURN(job->steps_,
                        ResolveLastStep(settings, run.spec(), run.dataset(), keeper.resume().start()));
    return ResolveLearningRate(settings, keeper.resume(), run, job->steps_);
  };
  EP_RETURN_IF_ERROR(resolve_rate().status());  // before the slow part
  if (settings.train_iters && keeper.resume().resets_data() && job->steps_ <= keeper.resume().start().step) {
    return Invalid(
        "--reset-data goes on after step %d, and --train-iters %d counts the steps of all phases; raise it",
        keeper.resume().start().step, job->steps_);
  }
  EP_RETURN_IF_ERROR(keeper.CheckEnding(job->steps_));
  EP_RETURN_IF_ERROR(job->profiling_.CheckFlags(job->steps_));
  EP_RETURN_IF_ERROR(job->monitoring_.Prepare());
  EP_RETURN_IF_ERROR(keeper.Start());
  const Progress start = keeper.resume().start();
  EP_RETURN_IF_ERROR(job->monitoring_.Start(start.step));
  EP_ASSIGN_OR_RETURN(const LearningRate rate, resolve_rate());

  TrainingLoop& loop = job->loop_.emplace(settings, run, keeper, job->monitoring_, job->profiling_, peers,
                                          start, job->steps_, rate);
  if (run.is_first_rank()) Print(NotesOnSteps(settings, run, start, job->steps_, rate));
  EP_RETURN_IF_ERROR(loop.Begin());
  return job;
}

absl::Status TrainingJob::Finish() {
  TrainingLoop& loop = *loop_;
  absl::Status status = loop.End();
  if (status.ok() && loop.finished()) status = keeper_.Export(loop.step());
  if (run_.profiler().has_steps()) status.Update(Summarize(run_, keeper_, profiling_, loop, steps_));
  if (!status.ok() || loop.finished() || loop.running()) return status;

  const std::string stopped =
      absl::StrFormat("stopped after step %d of %d by %s; %s", loop.step(), steps_,
                      loop.stop_reason().value_or("--exit-interval"),
                      settings_.save ? "continue with --load " + ShellQuoted(*settings_.save)
                                     : "without --save, nothing was kept");
  if (loop.stop_reason()) return absl::CancelledError(stopped);
  if (run_.is_first_rank()) Print("The run " + stopped + "\n");
  return absl::OkStatus();
}

absl::Status TrainCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(const std::unique_ptr<TrainingJob> job, TrainingJob::Start(settings, peers));
  while (job->running()) job->Step();
  return job->Finish();
}

}  // namespace eagerpipe
