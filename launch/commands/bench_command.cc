#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "absl/strings/str_join.h"
#include "launch/commands/commands.h"
#include "launch/commands/open_run.h"
#include "launch/console/console.h"
#include "launch/console/training_console.h"
#include "launch/flags/resolve.h"
#include "launch/flags/run_options.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/planner/layer_split.h"
#include "runtime/profile/timed_variants.h"
#include "runtime/report/report.h"
#include "runtime/report/step_json.h"
#include "runtime/report/trace_events.h"
#include "runtime/train/run.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {
namespace {

constexpr int kDefaultRounds = 5, kUntimedRounds = 1;

// A variant is one schedule with overlap off or on; its number is its plan's index in the run's layout.
//
// Fills the run's profiler. Variants take turns, so that a drifting clock or a warming card treats
// them alike. Steps are the ones that `train` runs, optimizer included; the first round is not timed.
absl::Status TimeVariants(Run& run, const Settings& settings) {
  const int64_t rounds = kUntimedRounds + settings.train_iters.value_or(kDefaultRounds),
                variants = run.spec().schedule_count();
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
    run.profiler().Settle();
    run.profiler().Add(step, variant, run.trainer().FinishStep());
    if (run.is_first_rank() && !settings.json && step % variants == 0) {
      progress.Show(absl::StrFormat("round %d/%d%s", round + 1, rounds, round + 1 == rounds ? "\n" : ""),
                    round + 1 == rounds);
    }
  }
  run.profiler().Settle();
  return absl::OkStatus();
}

int64_t PeakMemory(const std::vector<RankReport>& reports) {
  return std::ranges::max(reports, {}, &RankReport::peak_memory_bytes).peak_memory_bytes;
}

// The report's cases, and a trace of each variant's last step, over all groups. Rank 0 holds them.
class BenchProfile {
 public:
  // `timed` has the labels of all variants.
  BenchProfile(std::set<std::string> timed, Peers& peers)
      : timed_(std::move(timed)), peers_(peers), tracer_(trace_, started_, peers.size()) {}

  // Collective.
  void AddCase(Run& run, int variant, const std::vector<RankReport>& reports) {
    const GridStep step = CollectMedianStep(run.profiler().Recent(variant, kUntimedRounds), peers_);
    if (!run.is_first_rank()) return;
    const ProfiledRun profiled = run.Profiled(variant);
    std::optional<OtherSchedules> others = BuildOtherSchedules(profiled);
    if (others) others->timed = timed_;
    const double step_ms = reports[0].timing.step_ms;
    diagnoses_.emplace_back(Diagnose(profiled, step, others, step_ms), step[0].step);
    variants_.push_back(
        {profiled.schedule(), SplitOfCuts(run.layout().staging.cuts), step_ms, PeakMemory(reports)});
    cases_.emplace_back(CaseJson(run, variant, reports))["timeline"] =
        TimelineJson(profiled, step, diagnoses_.back().first);
  }

  // Once all variants have run, each case is advised the faster ones, ahead of any prediction.
  void AddDiagnoses(nlohmann::ordered_json& results) {
    for (size_t index = 0; index < diagnoses_.size(); ++index) {
      auto& [diagnosis, step] = diagnoses_[index];
      const std::vector<FlagChange> faster = FasterVariants(variants_[index], variants_);
      diagnosis.changes.insert(diagnosis.changes.begin(), faster.begin(), faster.end());
      results[index]["diagnosis"] = cases_[index]["diagnosis"] = DiagnosisJson(diagnosis, step);
    }
  }

  // Collective.
  void AddTraces(Run& run) {
    std::vector<int> variants(run.spec().schedule_count());
    std::iota(variants.begin(), variants.end(), 0);
    std::ranges::sort(variants, {}, [&](int variant) { return run.profiler().Latest(variant).step; });
    for (const int variant : variants) {
      if (traced_spans_ > kMostTracedSpans / 2) return;
      traced_spans_ += SpansPerStep(run.spec(), run.layout().plans[variant]);
      const GridStep step = CollectStep(run.profiler().Latest(variant), peers_);
      if (run.is_first_rank()) tracer_.Add(run.Profiled(variant), {step});
    }
  }

  absl::Status Write(const OutputFolder& folder, const nlohmann::ordered_json& settings) {
    tracer_.Close();
    EP_RETURN_IF_ERROR(folder.Write(kTraceFile, std::move(trace_).str()));
    return WriteProfileAndReport(folder.path(), started_, settings, cases_);
  }

 private:
  std::set<std::string> timed_;
  Peers& peers_;
  double started_ = HostMilliseconds();
  std::ostringstream trace_;
  Tracer tracer_;
  int64_t traced_spans_ = 0;
  nlohmann::ordered_json cases_;
  std::vector<TimedVariant> variants_;                    // like `cases_`
  std::vector<std::pair<Diagnosis, int64_t>> diagnoses_;  // likewise, each with its step
};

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

nlohmann::ordered_json ResultJson(Run& run, int variant, BenchProfile& profile) {
  const std::vector<RankReport> reports = GatherReports(run, variant, kUntimedRounds);
  profile.AddCase(run, variant, reports);
  const auto [fastest, slowest] =
      std::ranges::minmax(run.profiler().Timings(variant, kUntimedRounds), {}, &StepTiming::step_ms);
  double exposed = 0, hidden = 0;
  for (const RankReport& report : reports) {
    exposed += report.timing.exposed_comm_ms / static_cast<double>(reports.size());
    hidden += report.timing.hidden_comm_ms / static_cast<double>(reports.size());
  }
  return {{"schedule", run.spec().Schedules()[variant].name},
          {"overlap", run.spec().Schedules()[variant].overlap},
          {"step_ms", reports[0].timing.step_ms},
          {"step_ms_min", fastest.step_ms},
          {"step_ms_max", slowest.step_ms},
          {"predicted_ms", run.layout().Predict(variant).step},
          {"layer_split", SplitOfCuts(run.layout().staging.cuts)},
          {"tokens_per_s", run.TokensPerSecond(reports[0].timing.step_ms)},
          {"exposed_comm_ms", exposed},
          {"hidden_comm_ms", hidden},
          {"peak_memory_bytes", PeakMemory(reports)},
          {"ranks", RanksJson(run, reports)}};
}

// Schedules that place their stages alike share one set of weights. Each group is a value for --schedule.
// Unless it was asked for by name, a schedule is left out if another flag rules it out.
absl::StatusOr<std::vector<std::string>> GroupSchedules(Settings settings, int ranks) {
  settings.send_recv_overlap = true;
  EP_ASSIGN_OR_RETURN(const Grid grid, ResolveGrid(settings, ranks));
  EP_ASSIGN_OR_RETURN(const std::vector<ScheduleChoice> variants, ResolveSchedules(kBench, settings));
  std::vector<std::vector<int>> placements;
  std::vector<std::string> groups;
  for (const ScheduleChoice& variant : variants) {
    EP_ASSIGN_OR_RETURN(const int micro_batches, ResolveMicroBatches(settings, variant));
    const RunSpec spec{.micro_batches = micro_batches,
                       .slices = SlicesOf(settings, variant),
                       .pp_size = grid.pp_size,
                       .stages_per_rank = settings.stages_per_rank};
    const absl::StatusOr<Schedule> schedule = variant.is_auto() ? Schedule() : ScheduleOf(spec, variant);
    const bool is_ruled_out =
        !schedule.ok() || (!variant.is_auto() && settings.layer_split &&
                           std::ssize(SplitList(*settings.layer_split)) != schedule->stages());
    if (is_ruled_out && !settings.schedule) continue;
    EP_RETURN_IF_ERROR(schedule.status());
    const auto found = std::ranges::find(placements, schedule->stage_rank);
    if (found != placements.end()) {
      absl::StrAppend(&groups[found - placements.begin()], ",", variant.name);
    } else {
      placements.push_back(schedule->stage_rank);
      groups.push_back(variant.name);
    }
  }
  return groups;
}

absl::StatusOr<std::set<std::string>> LabelsOfVariants(Settings settings,
                                                       const std::vector<std::string>& groups) {
  settings.schedule = absl::StrJoin(groups, ",");
  EP_ASSIGN_OR_RETURN(const std::vector<ScheduleChoice> variants, ResolveSchedules(kBench, settings));
  std::set<std::string> labels;
  for (const ScheduleChoice& variant : variants) labels.insert(LabelOf(variant));
  return labels;
}

// The run's records quote `settings` as they were given, and not the group.
absl::StatusOr<std::unique_ptr<Run>> StartGroup(const Settings& settings, const std::string& group,
                                                Peers& peers, Console& console) {
  Settings of_group = settings;
  of_group.schedule = group;
  EP_ASSIGN_OR_RETURN(Cluster cluster, JoinCluster(settings, peers));
  EP_ASSIGN_OR_RETURN(RunInputs inputs, OpenInputs(kBench, of_group, std::nullopt, cluster, peers));
  RunOptions options = RunOptionsOf(kBench, settings, inputs.spec);
  EP_ASSIGN_OR_RETURN(std::unique_ptr<Run> run,
                      Run::Create(std::move(cluster), std::move(inputs), std::move(options), peers, console));
  console.ShowStartUp(*run, /*loads_checkpoint=*/false);
  EP_RETURN_IF_ERROR(run->Start(/*loads_checkpoint=*/false));
  return run;
}

absl::Status Report(Run& run, const Settings& settings, const nlohmann::ordered_json& results,
                    BenchProfile& profile, Peers& peers) {
  nlohmann::ordered_json report = {{"settings", SettingsJson(run)}, {"results", results}};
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
  EP_RETURN_IF_ERROR(run.WriteJson("bench.json", report));
  return peers.Agree(run.is_first_rank() ? profile.Write(run.output(), report["settings"]) : absl::OkStatus(),
                     "after the last step");
}

}  // namespace

absl::Status BenchCommand(const Settings& settings, Peers& peers) {
  if (settings.train_iters == 0) return Invalid("--train-iters 0: bench needs at least one step to time");
  const absl::StatusOr<std::vector<std::string>> groups = GroupSchedules(settings, peers.size());
  EP_RETURN_IF_ERROR(peers.Agree(groups.status()));
  nlohmann::ordered_json results;
  const absl::StatusOr<std::set<std::string>> labels = LabelsOfVariants(settings, *groups);
  EP_RETURN_IF_ERROR(peers.Agree(labels.status()));
  BenchProfile profile(*labels, peers);
  TrainingConsole console(peers.rank(), /*warnings_only=*/settings.json);
  for (size_t group = 0;; ++group) {
    EP_ASSIGN_OR_RETURN(const std::unique_ptr<Run> started,
                        StartGroup(settings, (*groups)[group], peers, console));
    Run& run = *started;
    EP_RETURN_IF_ERROR(TimeVariants(run, settings));
    peers.StopTraining();
    for (int variant = 0; variant < run.spec().schedule_count(); ++variant)
      results.push_back(ResultJson(run, variant, profile));
    profile.AddTraces(run);
    if (group + 1 < groups->size()) continue;
    EP_RETURN_IF_ERROR(run.OpenOutput({}, console));
    profile.AddDiagnoses(results);
    return Report(run, settings, results, profile, peers);
  }
}

}  // namespace eagerpipe
