#include <algorithm>
#include <cmath>
#include <utility>

#include "launch/commands/commands.h"
#include "launch/commands/open_run.h"
#include "launch/console/training_console.h"
#include "launch/flags/run_options.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/text.h"
#include "runtime/train/run_records.h"
#include "runtime/train/validation.h"

namespace eagerpipe {
namespace {

// Leaves the data to evaluate in --data-path and --split. A training run's flags name its validation data,
// unless the command line names other data.
absl::Status ChooseDataToEvaluate(Settings& settings) {
  const auto is_direct = [&](const char* flag) { return settings.given_directly.contains(flag); };
  if (is_direct("data-path")) {
    if (!is_direct("valid-data-path")) settings.valid_data_path.reset();
    if (!is_direct("split")) settings.split.reset();
    if (!is_direct("mock-data")) settings.mock_data = false;
  }
  if (settings.valid_data_path) {
    settings.data_path = std::exchange(settings.valid_data_path, std::nullopt);
    settings.split.reset();
    settings.mock_data = false;
  }
  return settings.data_path || settings.mock_data ? absl::OkStatus()
                                                  : Invalid("there is nothing to evaluate: give --data-path");
}

// Collective. A training run's flags name its own folders. The records are on rank 0's host.
void KeepClearOfTrainingRun(Settings& settings, Peers& peers, Console& console) {
  const bool is_taken = settings.output_dir && HoldsTrainingRecords(*settings.output_dir);
  if (!peers.Gather(is_taken ? "taken" : "", "while starting")[0].empty()) {
    console.Warn({"--output-dir holds a training run's records, so these go to a new folder"});
    settings.output_dir.reset();
  }
  if (settings.save && settings.load != settings.save && !settings.given_directly.contains("load"))
    console.Warn(
        {"eval does not read --save; for the checkpoints there, add --load " + ShellQuoted(*settings.save)});
}

std::string LossTable(const Validation& validation) {
  std::vector<std::vector<std::string>> rows = {{"data", "loss", "perplexity"}};
  const auto add = [&](const std::string& name, double loss) {
    rows.push_back({name, absl::StrFormat("%.4f", loss), absl::StrFormat("%.3f", std::exp(loss))});
  };
  for (const auto& [source, loss] : validation.loss_by_source) add(source, loss);
  add("all " + WithCommas(static_cast<double>(validation.targets)) + " targets", validation.loss);
  return FormatTable(rows);
}

nlohmann::ordered_json EvalSummary(const Run& run, const Resume& resume, const Validation& validation,
                                   double elapsed_ms) {
  const int64_t samples = run.dataset().samples_per_epoch();
  nlohmann::ordered_json json = {{"settings", SettingsJson(run)}};
  if (resume.found()) json["checkpoint_step"] = resume.manifest().progress.step;
  validation.AddTo(json);
  json["perplexity"] = std::exp(validation.loss);
  json["samples"] = samples;
  json["targets"] = validation.targets;
  json["tokens_per_s"] = static_cast<double>(samples * run.spec().seq) * 1e3 / elapsed_ms;
  for (int rank = 0; rank < run.peers().size(); ++rank) {
    const auto& by_plan = run.layout().memory[run.spec().grid().PlaceOf(rank).pp_rank];
    json["ranks"].push_back(RankJson(run, rank, std::ranges::max(by_plan, {}, &MemoryUse::total)));
  }
  return json;
}

absl::Status EvaluateAll(Run& run, const Resume& resume, TrainingConsole& console) {
  const int64_t samples = run.dataset().samples_per_epoch();
  const Stopwatch stopwatch;
  const auto show = [&](int64_t done) { console.ShowSamplesDone(done, samples, stopwatch.Milliseconds()); };
  EP_ASSIGN_OR_RETURN(const Validation validation,
                      Validate(run, run.dataset(), samples, "while evaluating", show));
  if (validation.targets == 0) return Invalid("the data's mask leaves no token to predict");
  if (!std::isfinite(validation.loss)) return Invalid("the loss is not finite; check the weights");
  console.Print("\n" + LossTable(validation));
  return run.WriteJson("summary.json", EvalSummary(run, resume, validation, stopwatch.Milliseconds()));
}

}  // namespace

absl::Status EvalCommand(const Settings& given, Peers& peers) {
  TrainingConsole console(peers.rank());
  Settings settings = given;
  EP_RETURN_IF_ERROR(ChooseDataToEvaluate(settings));
  // Only the weights are taken, so the data need not be the checkpoint's.
  EP_ASSIGN_OR_RETURN(Resume resume, Resume::Find({.load = settings.load, .finetune = true}, peers));
  EP_ASSIGN_OR_RETURN(Cluster cluster, JoinCluster(settings, peers));
  EP_ASSIGN_OR_RETURN(RunInputs inputs, OpenInputs(kEval, settings, resume.model(), cluster, peers));
  KeepClearOfTrainingRun(settings, peers, console);
  RunOptions options = RunOptionsOf(kEval, settings, inputs.spec);
  EP_ASSIGN_OR_RETURN(const std::unique_ptr<Run> run,
                      Run::Create(std::move(cluster), std::move(inputs), std::move(options), peers, console));
  EP_RETURN_IF_ERROR(peers.Agree(resume.CheckFits(*run)));
  console.ShowStartUp(*run, /*loads_checkpoint=*/resume.found());
  EP_RETURN_IF_ERROR(run->Start(/*loads_checkpoint=*/resume.found()));
  {
    const Watchdog::Pause for_the_disk(peers.watchdog());
    EP_RETURN_IF_ERROR(resume.Restore(*run));
    console.Print(resume.Report(*run, {}));
    EP_RETURN_IF_ERROR(run->OpenOutput({}, console));
  }
  return EvaluateAll(*run, resume, console);
}

}  // namespace eagerpipe
