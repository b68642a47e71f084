#include "runtime/train/profiling.h"

#include <glog/logging.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/report/report.h"
#include "runtime/report/step_json.h"
#include "runtime/report/trace_events.h"

namespace eagerpipe {

struct Profiling::Facts {
  ProfiledRun run;
  std::optional<OtherSchedules> others;
  nlohmann::ordered_json settings, one_case;
};

Profiling::Facts Profiling::FactsOf(const std::vector<RankReport>& reports) const {
  const ProfiledRun run = run_.Profiled(0);
  return {run, BuildOtherSchedules(run), SettingsJson(run_), CaseJson(run_, 0, reports)};
}

int64_t Profiling::DefaultSteps() const {
  constexpr int64_t kSpansInASmallTrace = 100'000, kMostSteps = 3;
  return std::clamp<int64_t>(kSpansInASmallTrace / SpansPerStep(run_.spec(), run_.layout().plans[0]), 1,
                             kMostSteps);
}

absl::Status Profiling::CheckSteps(int64_t last_step) const {
  const std::optional<int64_t>&start = options_.first_step, &end = options_.last_step;
  if (start && end && *end < *start)
    return Invalid(
        "--profile-step-end %d is before --profile-step-start %d; steps count from 1, and both are traced",
        *end, *start);
  if (start > std::max<int64_t>(last_step, 1) && !options_.may_start_after_end)
    return Invalid(
        "--profile-step-start %d is after the run's last step, %d; lower it, or raise --train-iters", *start,
        last_step);
  const int64_t most =
      std::max<int64_t>(1, kMostTracedSpans / SpansPerStep(run_.spec(), run_.layout().plans[0]));
  if (start && end && std::min(*end, last_step) - *start >= most) {
    return Invalid(
        "steps %d to %d would make a trace too large to open; this run can trace %d, so lower "
        "--profile-step-end to %d",
        *start, *end, most, *start + most - 1);
  }
  return absl::OkStatus();
}

void Profiling::Start(int64_t step) {
  started_ = HostMilliseconds();
  const int64_t further = DefaultSteps() - 1;
  const std::optional<int64_t>& end = options_.last_step;
  first_traced_ = options_.first_step.value_or(end ? *end - further : step + kWarmUpSteps + 1);
  last_traced_ = end.value_or(std::max<int64_t>(first_traced_, 1) + further);
  // A run that resumes after its chosen steps keeps their trace. Only rank 0 sees the file, so its answer is
  // all-reduced.
  std::error_code ignored;
  double is_kept = last_traced_ <= step && run_.is_first_rank() &&
                           std::filesystem::exists(run_.output().path() / kTraceFile, ignored)
                       ? 1
                       : 0;
  peers_.Sum({&is_kept, 1}, "while starting");
  needs_trace_ = is_kept == 0;
}

void Profiling::Keep() {
  const RankStep& step = run_.profiler().Latest(0);
  if (step.step >= first_traced_ && step.step <= last_traced_) kept_.push_back(step);
}

void Profiling::CollectTrace(const std::vector<RankStep>& steps) {
  for (const RankStep& step : steps) unwritten_trace_.push_back(CollectStep(step, peers_));
  needs_trace_ = false;
}

// The report is about the chosen steps if there are any, and else about the latest.
void Profiling::CollectShownStep() {
  const std::vector<RankStep> kept = std::exchange(kept_, {});
  if (shows_chosen_step_) return;
  shows_chosen_step_ = HasChosenSteps() && !kept.empty();
  shown_ = CollectMedianStep(shows_chosen_step_ ? kept : run_.profiler().Recent(0, kWarmUpSteps), peers_);
}

void Profiling::WriteInBackground() {
  CollectTrace(kept_);
  CollectShownStep();
  const std::vector<RankReport> reports = GatherReports(run_, 0, kWarmUpSteps);
  if (!run_.is_first_rank()) return;
  writing_ = std::async(std::launch::async, [this, facts = FactsOf(reports)] {
    nlohmann::ordered_json diagnosis;
    const absl::Status status = WriteFiles(facts, diagnosis);
    LOG_IF(WARNING, !status.ok()) << status.message() << ". The run goes on, and tries again at its end";
  });
}

absl::Status Profiling::Finish(const std::vector<RankReport>& reports, nlohmann::ordered_json& diagnosis) {
  peers_.StopTraining();  // the others wait for rank 0's simulator and disk
  if (writing_.valid()) writing_.get();
  if (needs_trace_ && kept_.empty()) {  // the run ended before the steps that it was to trace
    std::vector<RankStep> latest = run_.profiler().Recent(0, 0);
    latest.erase(latest.begin(), latest.end() - std::min<int64_t>(DefaultSteps(), std::ssize(latest)));
    CollectTrace(latest);
  } else {
    CollectTrace(kept_);
  }
  CollectShownStep();
  return peers_.Agree(run_.is_first_rank() ? WriteFiles(FactsOf(reports), diagnosis) : absl::OkStatus(),
                      "after the last step");
}

absl::Status Profiling::WriteFiles(Facts facts, nlohmann::ordered_json& diagnosis) {
  const std::filesystem::path& folder = run_.output().path();
  facts.one_case.update(StepJson(facts.run, shown_, facts.others, facts.one_case["step_ms"].get<double>()));
  diagnosis = facts.one_case["diagnosis"];
  absl::Status status;
  if (!unwritten_trace_.empty()) {
    status = WriteWhole(folder / kTraceFile, [&](std::ostream& out) {
      Tracer tracer(out, started_, peers_.size());
      tracer.Add(facts.run, unwritten_trace_);
      tracer.Close();
      return absl::OkStatus();
    });
  }
  if (status.ok()) unwritten_trace_ = {};
  status.Update(WriteProfileAndReport(folder, started_, facts.settings,
                                      nlohmann::ordered_json::array({facts.one_case})));
  return status;
}

}  // namespace eagerpipe
