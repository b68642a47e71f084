#include "launch/training_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/data_options.h"
#include "launch/resolve.h"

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

// --epochs counts samples, of which earlier steps may have taken another number.
int64_t LastStep(const Settings& settings, const RunSpec& spec, int64_t steps_afresh, const Progress& start) {
  if (settings.train_iters || !settings.data_path) return steps_afresh;
  return std::max(start.step, start.step + steps_afresh - start.samples / spec.samples_per_step());
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrainingJob>> TrainingJob::Start(const Settings& settings, Peers& peers) {
  std::unique_ptr<TrainingJob> job(new TrainingJob(settings, peers));
  Run& run = job->run_;
  EP_RETURN_IF_ERROR(job->keeper_.Prepare());
  EP_ASSIGN_OR_RETURN(const int64_t steps_afresh, ResolveSteps(settings, run.spec(), run.dataset()));
  EP_RETURN_IF_ERROR(ResolveLearningRate(settings, steps_afresh).status());  // before the slow part
  EP_RETURN_IF_ERROR(job->profiling_.CheckFlags(steps_afresh));
  EP_RETURN_IF_ERROR(job->monitoring_.Prepare());
  EP_ASSIGN_OR_RETURN(const Progress start, job->keeper_.Start());
  EP_RETURN_IF_ERROR(job->monitoring_.Start(start.step));
  job->steps_ = LastStep(settings, run.spec(), steps_afresh, start);
  EP_ASSIGN_OR_RETURN(job->rate_, ResolveLearningRate(settings, job->steps_));

  TrainingLoop& loop = job->loop_.emplace(settings, run, job->keeper_, job->monitoring_, job->profiling_,
                                          peers, start, job->steps_);
  if (loop.finished() && run.is_first_rank())
    Print(absl::StrFormat("Nothing to train: the run ends at step %d; raise --train-iters for more\n",
                          job->steps_));
  EP_RETURN_IF_ERROR(loop.Begin());
  return job;
}

absl::Status TrainingJob::Finish() {
  TrainingLoop& loop = *loop_;
  absl::Status status = loop.End();
  if (status.ok() && loop.finished()) status = keeper_.Export(loop.step());
  if (run_.profiler().has_steps()) status.Update(Summarize(run_, keeper_, profiling_, loop, steps_));
  if (!status.ok() || loop.finished() || loop.running()) return status;

  const std::string stopped = absl::StrFormat(
      "stopped after step %d of %d by %s; %s", loop.step(), steps_,
      loop.stop_reason().value_or("--exit-interval"),
      settings_.save ? "continue with --load " + *settings_.save : "without --save, nothing was kept");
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
