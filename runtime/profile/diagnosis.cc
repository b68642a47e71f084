#include "runtime/profile/diagnosis.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "runtime/base/median.h"

namespace eagerpipe {
namespace {

// Puts the causes on a critical path into words.
class Explainer {
 public:
  Explainer(const ProfiledRun& run, const Diagnosis& diagnosis)
      : run_(run), path_(diagnosis.path), measured_(diagnosis.measured) {}

  Finding Explain(Cause cause, double path_ms) const {
    std::map<std::pair<int, int>, double> times;
    for (const PathSegment& segment : path_) {
      if (segment.cause == cause) times[{segment.rank, segment.detail}] += LengthOf(segment.span);
    }
    const auto [culprit, time] =
        *std::ranges::max_element(times, {}, [](const auto& entry) { return entry.second; });
    Finding finding{cause, culprit.first, culprit.second, path_ms};
    const Grid grid = run_.spec.grid();
    const auto say = [&](const std::string& headline, const char* what, const char* remedy) {
      finding.headline = headline;
      finding.text = absl::StrFormat("%s %s of the critical path. %s", what, Share(path_ms), remedy);
    };
    switch (cause) {
      case Cause::kStage:
        ExplainStage(finding);
        break;
      case Cause::kLink:
        ExplainLink(time, finding);
        break;
      case Cause::kTensorParallel:
        say("The tensor-parallel group of " + Describe(grid.TpGroupOf(finding.rank)),
            "Collectives inside jobs, which nothing hides, are",
            "Keep each group on one host, or lower `--tensor-parallel-size`.");
        break;
      case Cause::kDataParallel:
        say("Traffic in the data-parallel group of " + Describe(grid.DpGroupOf(finding.rank)),
            "The reduce-scatter of the gradients and the all-gather of the new weights are",
            "They happen once a step, so more `--micro-batches` spread their cost.");
        break;
      case Cause::kOptimizer:
        say("The optimizer of " + run_.RankOnHost(finding.rank), "The gradients' norm and the update are",
            "They happen once a step, so more `--micro-batches` spread their cost.");
        break;
      case Cause::kData:
        say("The reading of data by " + run_.RankOnHost(finding.rank), "Waiting for the batch is",
            "Put `--data-path` on a faster or a local disk.");
        break;
      case Cause::kHost:
        say("Waiting for the hosts", "Gaps between the end of one thing and the launch of the next are",
            "Give each rank a free core, and each job more work with `--micro-batch-size`.");
        break;
    }
    return finding;
  }

 private:
  std::string Share(double time) const { return absl::StrFormat("%.0f%%", 100 * time / measured_.step_ms); }
  std::string PerMicroBatch(double time) const { return FormatMilliseconds(time / run_.spec.micro_batches); }

  // The median of `compute_ms` over `members`, without `rank`.
  double TypicalOf(const Members& members, int rank) const {
    std::vector<double> others;
    for (int index = 0; index < members.count; ++index) {
      if (members.RankAt(index) != rank) others.push_back(measured_.compute_ms[members.RankAt(index)]);
    }
    return others.empty() ? measured_.compute_ms[rank] : LowerMedian(others);
  }

  // The last stage of an even pipeline has much of the path too, so a stage is judged by its time.
  void ExplainStage(Finding& finding) const {
    constexpr double kUneven = 1.15;
    const Grid grid = run_.spec.grid();
    const int rank = finding.rank;
    const double time = measured_.compute_ms[rank], in_pipeline = TypicalOf(grid.PipelineOf(rank), rank),
                 alike = TypicalOf(grid.StageGroupOf(rank), rank);
    const std::string stage = absl::StrFormat("Stage %d (%s)", finding.detail, run_.RankOnHost(rank));
    finding.headline = grid.size() == 1 ? "Compute" : stage;
    finding.text = absl::StrFormat("Jobs are %s of the critical path", Share(finding.path_ms));
    if (grid.size() == 1) return absl::StrAppend(&finding.text, ".");
    absl::StrAppendFormat(&finding.text,
                          ", and rank %d has the most of that. It computes for %s a micro-batch", rank,
                          PerMicroBatch(time));
    if (time > kUneven * alike) {
      absl::StrAppendFormat(
          &finding.text, ", and the same layers take %s on other ranks: look at its device, not the split.",
          PerMicroBatch(alike));
    } else if (time > kUneven * in_pipeline) {
      absl::StrAppendFormat(&finding.text,
                            " against %s on the other ranks of its pipeline, which idle for it.",
                            PerMicroBatch(in_pipeline));
    } else if (grid.pp_size > 1) {
      absl::StrAppendFormat(&finding.text,
                            " against %s on the others, so it is not much slower than they are.",
                            PerMicroBatch(in_pipeline));
    } else {
      finding.text += ".";
    }
    if (grid.pp_size == 1) return;
    absl::StrAppendFormat(&finding.text, " At these job times the schedule leaves a bubble of %.0f%%.",
                          100 * WithFreeLinks().bubble);
  }

  void ExplainLink(double time, Finding& finding) const {
    constexpr double kUneven = 2;
    const Route route{finding.detail, finding.rank};
    const std::string link =
        absl::StrFormat("link from %s to %s", run_.RankOnHost(route.from), run_.RankOnHost(route.to));
    finding.headline = "The " + link;
    finding.text =
        absl::StrFormat("Messages on the wire are %s of the critical path, and this link's are %s.",
                        Share(finding.path_ms), Share(time));
    std::vector<double> others;
    for (const auto& [other, latency] : measured_.links) {
      if (other != route) others.push_back(latency);
    }
    if (const auto found = measured_.links.find(route); found != measured_.links.end() && !others.empty()) {
      const double typical = LowerMedian(others);
      const bool stands_out = found->second > kUneven * typical;
      if (!stands_out && time < finding.path_ms / kUneven)
        finding.headline = "Communication, most of all on the " + link + ",";
      absl::StrAppendFormat(
          &finding.text, " A message takes %s on it, and %s on the median of the others%s",
          FormatMilliseconds(found->second), FormatMilliseconds(typical),
          stands_out ? ": `eagerpipe check` times each link alone." : ", so the links are alike.");
    }
    absl::StrAppendFormat(&finding.text, " With links that took no time, the step would take %s.",
                          FormatMilliseconds(measured_.Corrected(WithFreeLinks().step)));
  }

  Timeline WithFreeLinks() const {
    Costs costs = measured_.costs;
    costs.latency = 0;
    return Simulate(run_.plan(), costs, Rules::kSlots).value();
  }

  const ProfiledRun& run_;
  const std::vector<PathSegment>& path_;
  const MeasuredCosts& measured_;
};

// Ranks that take turns on a core make every job, message and collective of their host look slow.
void BlameSharedCores(const ProfiledRun& run, Diagnosis& diagnosis) {
  std::vector<Finding>& findings = diagnosis.findings;
  const Finding first = findings[0];
  const Placement& place = run.placements[first.rank];
  const auto ranks = std::ranges::count(run.placements, place.host, &Placement::host);
  if (place.run_cpus == 0 || ranks <= place.run_cpus) return;

  const auto only_looks_slow = [&](const Finding& finding) {
    if (finding.cause != Cause::kLink || run.placements[finding.rank].host != place.host ||
        run.placements[finding.detail].host != place.host)
      return false;
    const auto link = diagnosis.measured.links.find({finding.detail, finding.rank});
    return link == diagnosis.measured.links.end() || run.link_delay_ms < link->second / 2;
  };
  const bool works_on_cores = place.device.kind == DeviceKind::kCpu;
  const bool bounds = first.cause == Cause::kHost || only_looks_slow(first) ||
                      (works_on_cores && first.cause != Cause::kLink && first.cause != Cause::kData);
  if (bounds && works_on_cores) std::erase_if(findings, only_looks_slow);
  findings.insert(
      bounds ? findings.begin() : findings.end(),
      {.rank = first.rank,
       .headline = absl::StrFormat("%d ranks share %d core%s on %s,%s", ranks, place.run_cpus,
                                   place.run_cpus == 1 ? "" : "s", place.host, bounds ? " which" : ""),
       .text =
           "A rank that waits for a core makes its jobs and its messages look slow, and predictions take "
           "each rank to have a core of its own. Start fewer ranks on this host, or give them more cores."});
}

}  // namespace

Diagnosis Diagnose(const ProfiledRun& run, const GridStep& step, const std::optional<OtherSchedules>& others,
                   std::optional<double> median_ms) {
  constexpr double kLeastShare = 0.05;
  Diagnosis diagnosis{.path = CriticalPath(run, step)};
  diagnosis.measured = CostsOfStep(run, step, diagnosis.path);
  const auto times = TimeByCause(diagnosis.path);
  const Explainer explainer(run, diagnosis);
  for (size_t cause = 0; cause < times.size(); ++cause) {
    if (times[cause] > kLeastShare * diagnosis.measured.step_ms)
      diagnosis.findings.push_back(explainer.Explain(static_cast<Cause>(cause), times[cause]));
  }
  std::ranges::stable_sort(diagnosis.findings, std::greater(), &Finding::path_ms);
  BlameSharedCores(run, diagnosis);
  diagnosis.findings.at(0).headline += " bounds the step";
  for (Finding& finding : diagnosis.findings)
    finding.headline = std::string(absl::StripSuffix(finding.headline, ","));
  if (others) diagnosis.changes = PromisingChanges(run, diagnosis.measured, *others);
  diagnosis.tried_changes = others.has_value();
  for (FlagChange& change : diagnosis.changes)
    change.step_ms *= median_ms.value_or(diagnosis.measured.step_ms) / diagnosis.measured.step_ms;
  return diagnosis;
}

std::string Advise(const Diagnosis& diagnosis) {
  if (diagnosis.changes.empty()) {
    return diagnosis.tried_changes
               ? "No other schedule, split or overlap that fits is predicted to gain 2%."
               : "The run is too large to simulate other flags here; `eagerpipe plan` does that.";
  }
  const FlagChange& best = diagnosis.changes.front();
  return absl::StrFormat("`%s`%s %s to give %.0f%% more tokens a second, at %s a step.", best.flags,
                         best.caveat.empty() ? "" : ", which " + best.caveat + ",",
                         best.is_measured ? "was measured" : "is predicted", 100 * best.gain,
                         FormatMilliseconds(best.step_ms));
}

std::string FormatMilliseconds(double milliseconds) {
  return absl::StrFormat("%.*f ms", milliseconds < 10 ? 2 : milliseconds < 1000 ? 1 : 0, milliseconds);
}

}  // namespace eagerpipe
