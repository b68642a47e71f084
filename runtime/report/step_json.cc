#include "runtime/report/step_json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>

#include "runtime/profile/live_memory.h"
#include "runtime/report/trace_events.h"

namespace eagerpipe {
namespace {

// What keeps the page quick. Past it, jobs are drawn without their collectives, and then ranks are left out.
constexpr int64_t kMostDrawnSpans = 150'000;

// Times are flat lists of milliseconds from the first rank's start, to the microsecond.
class TimelineDrawing {
 public:
  TimelineDrawing(const ProfiledRun& run, const GridStep& step, const Diagnosis& diagnosis)
      : run_(run), step_(step), diagnosis_(diagnosis), origin_(step[0].whole.start) {
    for (const RankStep& rank : step) origin_ = std::min(origin_, rank.whole.start);
  }

  nlohmann::ordered_json Json() const {
    const bool with_collectives = SpansPerStep(run_.spec, run_.plan()) <= kMostDrawnSpans;
    const Timeline at_measured_costs =
                       Simulate(run_.plan(), diagnosis_.measured.costs, Rules::kSlots).value(),
                   at_start_up = run_.layout.Predict(run_.plan_index);
    nlohmann::ordered_json json = {{"step", step_[0].step},
                                   {"with_collectives", with_collectives},
                                   {"simulated_ms", at_measured_costs.step},
                                   {"start_up_ms", at_start_up.step}};
    const LiveMemory memory(run_);
    for (const int rank : DrawnRanks()) {
      json["rows"].push_back(Row(rank, with_collectives, memory.Over(step_[rank], rank)));
      const int pipeline_rank = run_.PipelineRank(rank);
      nlohmann::ordered_json& planned = json["plans"][std::to_string(pipeline_rank)];
      if (!planned.is_null()) continue;
      planned = Names(pipeline_rank);
      planned["simulated"] = Planned(at_measured_costs.jobs[pipeline_rank]);
      planned["start_up"] = Planned(at_start_up.jobs[pipeline_rank]);
    }
    json["path"] = Path();
    return json;
  }

 private:
  double At(double time) const { return std::round((time - origin_) * 1e3) / 1e3; }
  void Add(std::vector<double>& times, Span span) const {
    times.insert(times.end(), {At(span.start), At(span.end)});
  }

  // Pipeline by pipeline, from the one that bounds the step.
  std::vector<int> DrawnRanks() const {
    std::vector<int> ranks(step_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    const int culprit = diagnosis_.findings[0].rank;
    std::ranges::stable_sort(ranks, {}, [&](int rank) {
      return std::tuple(run_.Neighbour(rank, 0) != run_.Neighbour(culprit, 0), run_.Neighbour(rank, 0),
                        std::abs(run_.PipelineRank(rank) - run_.PipelineRank(culprit)));
    });
    size_t count = 0;
    for (int64_t spans = 0; count < ranks.size() && spans < kMostDrawnSpans; ++count)
      spans += std::ssize(step_[ranks[count]].tasks) + std::ssize(step_[ranks[count]].transfers);
    ranks.resize(count);
    std::ranges::sort(ranks);
    return ranks;
  }

  nlohmann::ordered_json Row(int rank, bool with_collectives, const std::vector<LiveBytes>& levels) const {
    const RankStep& step = step_[rank];
    std::vector<double> whole, data, tasks, transfers, collectives;
    Add(whole, step.whole);
    Add(data, step.data);
    for (const Span& task : step.tasks) Add(tasks, task);
    for (const AlignedTransfer& transfer : step.transfers) Add(transfers, transfer.wire);
    for (const AlignedCollective& collective : step.collectives) {
      if (!with_collectives && collective.job < step.norm()) continue;
      collectives.insert(collectives.end(),
                         {At(collective.span.start), At(collective.wire_start), At(collective.span.end)});
    }
    auto memory = nlohmann::ordered_json::array();
    for (const LiveBytes& level : levels)
      memory.insert(memory.end(), {At(level.time), level.activations, level.messages});
    return {{"rank", rank},
            {"pipeline_rank", run_.PipelineRank(rank)},
            {"whole", whole},
            {"data", data},
            {"blocks", tasks},
            {"transfers", transfers},
            {"collectives", collectives},
            {"memory", std::move(memory)}};
  }

  // A transfer is its name, and the pipeline's ranks that it goes from and to.
  nlohmann::ordered_json Names(int pipeline_rank) const {
    const Plan& plan = run_.plan();
    nlohmann::ordered_json json = {{"jobs", nlohmann::ordered_json::array()},
                                   {"transfers", nlohmann::ordered_json::array()}};
    for (const PlannedJob& planned : plan.ranks[pipeline_rank].jobs)
      json["jobs"].push_back(ToString(planned.job));
    for (const int id : plan.ranks[pipeline_rank].transfers) {
      const Transfer& transfer = plan.transfers[id];
      json["transfers"].push_back({ShortName(plan, transfer), transfer.from, transfer.to});
    }
    return json;
  }

  // From the measured start of the first stage's first job.
  std::vector<double> Planned(const std::vector<Span>& jobs) const {
    const double start = step_[run_.Neighbour(0, run_.plan().stage_rank[0])].tasks[0].start;
    std::vector<double> times;
    for (const Span& job : jobs) Add(times, {start + job.start, start + job.end});
    return times;
  }

  // Ranks and their stretches of the path. It does not swerve for a moment on another rank's host.
  std::vector<double> Path() const {
    std::vector<double> path;
    for (const PathSegment& segment : diagnosis_.path) {
      const bool is_detour =
          segment.detail == kNone && LengthOf(segment.span) < 0.01 * diagnosis_.measured.step_ms;
      if (path.empty() || (path[path.size() - 3] != segment.rank && !is_detour))
        path.insert(path.end(), {static_cast<double>(segment.rank), At(segment.span.start), 0});
      path.back() = At(segment.span.end);
    }
    return path;
  }

  const ProfiledRun& run_;
  const GridStep& step_;
  const Diagnosis& diagnosis_;
  double origin_;
};

}  // namespace

nlohmann::ordered_json DiagnosisJson(const Diagnosis& diagnosis, int64_t step) {
  nlohmann::ordered_json json = {{"step", step}, {"step_ms", diagnosis.measured.step_ms}};
  for (const Finding& finding : diagnosis.findings) {
    nlohmann::ordered_json& entry = json["findings"].emplace_back();
    entry = {{"cause", kCauseNames[static_cast<int>(finding.cause)]}, {"rank", finding.rank}};
    if (finding.detail != kNone)
      entry[finding.cause == Cause::kLink ? "from_rank" : "stage"] = finding.detail;
    entry.update({{"headline", finding.headline}, {"text", finding.text}});
  }
  const auto times = TimeByCause(diagnosis.path);
  for (size_t cause = 0; cause < times.size(); ++cause)
    json["critical_path_ms"][kCauseNames[cause]] = times[cause];
  json["advice"] = Advise(diagnosis);
  json["changes"] = nlohmann::ordered_json::array();
  for (const FlagChange& change : diagnosis.changes) {
    json["changes"].push_back({{"flags", change.flags},
                               {"caveat", change.caveat},
                               {"step_ms", change.step_ms},
                               {"gain", change.gain},
                               {"measured", change.is_measured},
                               {"peak_memory_bytes", change.memory_bytes}});
  }
  return json;
}

nlohmann::ordered_json TimelineJson(const ProfiledRun& run, const GridStep& step,
                                    const Diagnosis& diagnosis) {
  return TimelineDrawing(run, step, diagnosis).Json();
}

nlohmann::ordered_json StepJson(const ProfiledRun& run, const GridStep& step,
                                const std::optional<OtherSchedules>& others,
                                std::optional<double> median_ms) {
  const Diagnosis diagnosis = Diagnose(run, step, others, median_ms);
  return {{"diagnosis", DiagnosisJson(diagnosis, step[0].step)},
          {"timeline", TimelineJson(run, step, diagnosis)}};
}

}  // namespace eagerpipe
