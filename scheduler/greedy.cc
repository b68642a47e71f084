#include "scheduler/greedy.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <utility>

namespace eagerpipe {
namespace {

class GreedyScheduler {
 public:
  GreedyScheduler(const GreedyRules& rules, const Costs& costs)
      : rules_(rules),
        costs_(costs),
        stages_(rules.stage_rank.size()),
        ranks_(std::ranges::max(rules.stage_rank) + 1) {
    result_ = {.schedule = {.micro_batches = rules.micro_batches,
                            .stage_rank = rules.stage_rank,
                            .jobs = std::vector<std::vector<Job>>(ranks_.size()),
                            .weight_group = rules.weight_group,
                            .tuned = true},
               .busy = std::vector<Span>(ranks_.size()),
               .peak_live = std::vector<int>(stages_.size())};
    // Later stages come first: their jobs are nearer to freeing memory.
    for (int stage = static_cast<int>(stages_.size()) - 1; stage >= 0; --stage)
      ranks_[rules.stage_rank[stage]].stages.push_back(stage);
    stages_[0].input_at.resize(rules.micro_batches);
    wake_ups_.emplace(0, rules.stage_rank[0]);
  }

  GreedyResult Run() && {
    while (!wake_ups_.empty()) {
      const auto [now, rank] = wake_ups_.top();
      wake_ups_.pop();
      if (result_.busy[rank].end <= now) StartSomething(rank, now);
    }
    return std::move(result_);
  }

 private:
  struct StageState {
    int forwards = 0, input_grads = 0, weight_grads = 0;  // jobs started
    std::vector<double> input_at, gradient_at;            // by micro-batch, as far as they are known
  };

  struct RankState {
    std::vector<int> stages;
    bool owes_forward = false;
  };

  // The ranks of two neighbouring stages, or nothing if both are on one rank.
  std::optional<std::pair<int, int>> RouteOf(int from, int to) const {
    if (from < 0 || from == std::ssize(stages_) || rules_.stage_rank[from] == rules_.stage_rank[to])
      return std::nullopt;
    return std::pair(rules_.stage_rank[from], rules_.stage_rank[to]);
  }

  double ArrivalOf(double over_a_free_link, int from, int to) const {
    const auto route = rules_.buffered ? RouteOf(from, to) : std::nullopt;
    const auto next = route ? next_arrival_.find(*route) : next_arrival_.end();
    return next == next_arrival_.end() ? over_a_free_link : std::max(over_a_free_link, next->second);
  }

  bool HasInput(int stage, double now) const {
    const StageState& state = stages_[stage];
    return state.forwards < std::ssize(state.input_at) &&
           ArrivalOf(state.input_at[state.forwards], stage - 1, stage) <= now;
  }

  bool HasGradient(int stage, double now) const {
    const StageState& state = stages_[stage];
    return state.input_grads < std::ssize(state.gradient_at) &&
           ArrivalOf(state.gradient_at[state.input_grads], stage + 1, stage) <= now;
  }

  bool IsUnderLimit(int stage) const {
    return stages_[stage].forwards - stages_[stage].weight_grads < rules_.live_limit[stage];
  }
  bool HasWeightGrad(int stage) const { return stages_[stage].weight_grads < stages_[stage].input_grads; }

  void StartSomething(int rank, double now) {
    const auto first = [&](auto is_ready) -> std::optional<int> {
      const auto found = std::ranges::find_if(ranks_[rank].stages, is_ready);
      return found == ranks_[rank].stages.end() ? std::nullopt : std::optional(*found);
    };
    const auto backward = first([&](int stage) { return HasGradient(stage, now); });
    const auto forward = first([&](int stage) { return HasInput(stage, now) && IsUnderLimit(stage); });
    const auto full = first([&](int stage) { return HasInput(stage, now) && HasWeightGrad(stage); });
    if (backward && !(rules_.alternate && ranks_[rank].owes_forward && (forward || full))) {
      Start({*backward, JobKind::kInputGrad, stages_[*backward].input_grads++}, now);
    } else if (forward) {
      Start({*forward, JobKind::kForward, stages_[*forward].forwards++}, now);
    } else if (full) {  // these W jobs fill no gap, so run a whole group, which can be merged
      do {
        Start({*full, JobKind::kWeightGrad, stages_[*full].weight_grads++},
              std::max(now, result_.busy[rank].end));
      } while (stages_[*full].weight_grads % rules_.weight_group != 0 && HasWeightGrad(*full));
    } else if (const std::optional<int> stage = ChooseWeightGrad(rank)) {
      Start({*stage, JobKind::kWeightGrad, stages_[*stage].weight_grads++}, now);
    }
  }

  // The stage whose W runs next. A group of W jobs is finished before another stage's is started.
  std::optional<int> ChooseWeightGrad(int rank) const {
    std::optional<int> chosen;
    for (const int stage : ranks_[rank].stages) {
      if (HasWeightGrad(stage) && (!chosen || stages_[stage].weight_grads % rules_.weight_group != 0))
        chosen = stage;
    }
    return chosen;
  }

  void Start(const Job& job, double now) {
    const int rank = rules_.stage_rank[job.stage];
    std::vector<Job>& jobs = result_.schedule.jobs[rank];
    const bool merges = job.kind == JobKind::kWeightGrad && job.micro_batch % rules_.weight_group != 0 &&
                        jobs.back() == Job{job.stage, job.kind, job.micro_batch - 1};
    const double end = now + costs_.stages[job.stage].Of(job, merges);
    result_.busy[rank] = {jobs.empty() ? now : result_.busy[rank].start, end};
    jobs.push_back(job);
    wake_ups_.emplace(end, rank);
    if (job.kind == JobKind::kWeightGrad) return;

    if (const auto route = RouteOf(job.stage + (job.IsForward() ? -1 : 1), job.stage);
        route && rules_.buffered) {
      wake_ups_.emplace(next_arrival_[*route] = now + costs_.latency, rank);
    }
    ranks_[rank].owes_forward = !job.IsForward();
    StageState& state = stages_[job.stage];
    result_.peak_live[job.stage] =
        std::max(result_.peak_live[job.stage], state.forwards - state.weight_grads);
    const int next = job.stage + (job.IsForward() ? 1 : -1);
    if (next == std::ssize(stages_)) state.gradient_at.push_back(end);
    if (next < 0 || next == std::ssize(stages_)) return;
    const double arrival = end + (rules_.stage_rank[next] == rank ? 0 : costs_.latency);
    (job.IsForward() ? stages_[next].input_at : stages_[next].gradient_at).push_back(arrival);
    wake_ups_.emplace(arrival, rules_.stage_rank[next]);
  }

  using WakeUp = std::pair<double, int>;  // a time, and a rank that may then have something to start

  const GreedyRules& rules_;
  const Costs& costs_;
  std::vector<StageState> stages_;
  std::vector<RankState> ranks_;
  std::priority_queue<WakeUp, std::vector<WakeUp>, std::greater<>> wake_ups_;
  std::map<std::pair<int, int>, double> next_arrival_;  // the earliest, by route, once its buffer is emptied
  GreedyResult result_;
};

}  // namespace

GreedyResult ScheduleGreedily(const GreedyRules& rules, const Costs& costs) {
  return GreedyScheduler(rules, costs).Run();
}

}  // namespace eagerpipe
