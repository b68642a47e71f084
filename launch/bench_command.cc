#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/flag_parser.h"
#include "launch/resolve.h"
#include "launch/run.h"
#include "runtime/layer_split.h"

namespace eagerpipe {
namespace {

constexpr int kDefaultRounds = 5;

// This rank's timings, by variant. Variants take turns, so that a drifting clock or a warming card treats
// them alike. Steps are the ones that `train` runs, optimizer included; the first round is not timed.
absl::StatusOr<std::vector<std::vector<StepTiming>>> TimeVariants(Run& run, const Settings& settings) {
  const int64_t rounds = 1 + settings.train_iters.value_or(kDefaultRounds),
                variants = std::ssize(run.spec().variants);
  std::vector<std::vector<StepTiming>> timings(variants);
  ProgressLine progress;
  EP_RETURN_IF_ERROR(run.LoadBatch(1, 0));
  for (int64_t step = 1; step <= rounds * variants; ++step) {
    const int64_t round = (step - 1) / variants;
    const auto variant = static_cast<int>((step - 1 + round) % variants);  // each round starts one further on
    if (run.trainer().Step(step, settings.lr, variant).skipped) {
      return Invalid("step %d overflowed and skipped its update, which would flatter its time; lower --lr",
                     step);
    }
    EP_RETURN_IF_ERROR(run.LoadBatch(step + 1, step * run.spec().samples_per_step()));
    const StepTiming timing = BreakDown(run.trainer().FinishStep());
    if (round > 0) timings[variant].push_back(timing);
    if (run.is_first_rank() && !settings.json && step % variants == 0) {
      progress.Show(absl::StrFormat("round %d/%d%s", round + 1, rounds, round + 1 == rounds ? "\n" : ""),
                    round + 1 == rounds);
    }
  }
  return timings;
}

std::vector<std::string> TableRow(const nlohmann::ordered_json& result) {
  const auto number = [&](const char* key) { return result[key].get<double>(); };
  return {result["schedule"].get<std::string>(),
          result["overlap"].get<bool>() ? "on" : "off",
          absl::StrFormat("%.1f", number("step_ms")),
          absl::StrFormat("%.1f - %.1f", number("step_ms_min"), number("step_ms_max")),
          absl::StrFormat("%.1f", number("predicted_ms")),
          WithCommas(number("tokens_per_s")),
          absl::StrFormat("%.1f", number("exposed_comm_ms")),
          absl::StrFormat("%.1f", number("hidden_comm_ms")),
          FormatBytes(result["peak_memory_bytes"].get<int64_t>())};
}

nlohmann::ordered_json ResultJson(Run& run, int variant, const std::vector<StepTiming>& timings) {
  const std::vector<RankReport> reports = run.GatherReports(timings, variant);
  const auto [fastest, slowest] = std::ranges::minmax(timings, {}, &StepTiming::step_ms);
  double exposed = 0, hidden = 0;
  for (const RankReport& report : reports) {
    exposed += report.timing.exposed_comm_ms / static_cast<double>(reports.size());
    hidden += report.timing.hidden_comm_ms / static_cast<double>(reports.size());
  }
  return {
      {"schedule", run.spec().variants[variant].schedule},
      {"overlap", run.spec().variants[variant].overlap},
      {"step_ms", reports[0].timing.step_ms},
      {"step_ms_min", fastest.step_ms},
      {"step_ms_max", slowest.step_ms},
      {"predicted_ms", run.layout().Predict(variant).step},
      {"layer_split", SplitOfCuts(run.layout().staging.cuts)},
      {"tokens_per_s", run.TokensPerSecond(reports[0].timing.step_ms)},
      {"exposed_comm_ms", exposed},
      {"hidden_comm_ms", hidden},
      {"peak_memory_bytes", std::ranges::max(reports, {}, &RankReport::peak_memory_bytes).peak_memory_bytes},
      {"ranks", run.RanksJson(reports)}};
}

// Schedules that place their stages alike share one set of weights. Each group is a value for --schedule.
// Unless it was asked for by name, a schedule is left out if --layer-split or --stages-per-rank rules it out.
absl::StatusOr<std::vector<std::string>> GroupSchedules(Settings settings, int ranks) {
  settings.send_recv_overlap = true;
  EP_ASSIGN_OR_RETURN(const Grid grid, ResolveGrid(settings, ranks));
  EP_ASSIGN_OR_RETURN(const std::vector<Variant> variants, ResolveVariants(kBench, settings));
  std::vector<std::vector<int>> placements;
  std::vector<std::string> groups;
  for (const Variant& variant : variants) {
    EP_ASSIGN_OR_RETURN(const int micro_batches, ResolveMicroBatches(settings, variant));
    const RunSpec spec{
        .micro_batches = micro_batches, .ranks = grid.pipeline, .stages_per_rank = settings.stages_per_rank};
    const absl::StatusOr<Schedule> schedule = variant.is_auto() ? Schedule() : ScheduleOf(spec, variant);
    const bool is_ruled_out =
        !schedule.ok() || (!variant.is_auto() && settings.layer_split &&
                           std::ssize(SplitList(*settings.layer_split)) != schedule->stages());
    if (is_ruled_out && !settings.schedule) continue;
    EP_RETURN_IF_ERROR(schedule.status());
    const auto found = std::ranges::find(placements, schedule->stage_rank);
    if (found != placements.end()) {
      absl::StrAppend(&groups[found - placements.begin()], ",", variant.schedule);
    } else {
      placements.push_back(schedule->stage_rank);
      groups.push_back(variant.schedule);
    }
  }
  return groups;
}

absl::Status Report(Run& run, const Settings& settings, const nlohmann::ordered_json& results) {
  nlohmann::ordered_json report = {{"settings", run.SettingsJson()}, {"results", results}};
  report["settings"].erase("layer_split");  // each result has its own
  report["settings"].erase("schedule");
  std::vector<std::vector<std::string>> rows = {{"schedule", "overlap", "step ms", "fastest - slowest",
                                                 "predicted", "tokens/s", "exposed comm", "hidden comm",
                                                 "peak memory"}};
  for (const nlohmann::ordered_json& result : results) rows.push_back(TableRow(result));
  if (run.is_first_rank()) {
    Print(settings.json ? JsonText(report, 2)
                        : absl::StrFormat("%s\nMedians of %d steps. Communication is a mean over ranks; "
                                          "memory is the fullest rank's.\n",
                                          FormatTable(rows), settings.train_iters.value_or(kDefaultRounds)));
  }
  return run.WriteJson("bench.json", report);
}

}  // namespace

absl::Status BenchCommand(const Settings& settings, Peers& peers) {
  if (settings.train_iters == 0) return Invalid("--train-iters 0: bench needs at least one step to time");
  const absl::StatusOr<std::vector<std::string>> groups = GroupSchedules(settings, peers.size());
  EP_RETURN_IF_ERROR(peers.Agree(groups.status()));
  nlohmann::ordered_json results;
  for (size_t group = 0;; ++group) {
    Settings current = settings;
    current.schedule = (*groups)[group];
    peers.StopTraining();
    Run run(kBench, current, peers);
    EP_RETURN_IF_ERROR(run.Prepare());
    EP_RETURN_IF_ERROR(run.Start());
    EP_ASSIGN_OR_RETURN(const auto timings, TimeVariants(run, settings));
    for (int variant = 0; variant < std::ssize(timings); ++variant)
      results.push_back(ResultJson(run, variant, timings[variant]));
    if (group + 1 < groups->size()) continue;
    current.schedule = settings.schedule;  // for run.flags
    EP_RETURN_IF_ERROR(run.OpenOutput());
    return Report(run, settings, results);
  }
}

}  // namespace eagerpipe
