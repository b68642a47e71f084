#include "scheduler/greedy.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <utility>

namespace eagerpipe {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// When each rank next looks for a job. A search spends most of its time here, so this is a tournament tree
// without branches: times are not negative, so their bits sort as they do, and the last few hold the rank.
class WakeUps {
 public:
  explicit WakeUps(size_t ranks)
      : times_(ranks, kNever), leaves_(std::bit_ceil(ranks)), tree_(2 * leaves_, KeyOf(0, kNever)) {}

  int first() const { return static_cast<int>(tree_[1] & kRankBits); }
  double TimeOf(int rank) const { return times_[rank]; }

  void Set(int rank, double time) {
    times_[rank] = time;
    uint64_t key = KeyOf(rank, time);
    for (size_t node = leaves_ + rank; node > 1; node /= 2) {
      tree_[node] = key;
      key = std::min(key, tree_[node ^ 1]);
    }
    tree_[1] = key;
  }

 private:
  static constexpr uint64_t kRankBits = std::bit_ceil(uint64_t{kMaxRanks}) - 1;
  static uint64_t KeyOf(int rank, double time) { return (std::bit_cast<uint64_t>(time) & ~kRankBits) | rank; }

  std::vector<double> times_;
  size_t leaves_;
  std::vector<uint64_t> tree_;
};

class GreedyScheduler {
 public:
  GreedyScheduler(const GreedyRules& rules, const Costs& costs)
      : rules_(rules),
        costs_(costs),
        stages_(rules.stage_rank.size()),
        ranks_(std::ranges::max(rules.stage_rank) + 1),
        wake_ups_(ranks_.size()),
        busy_(ranks_.size()) {
    // Later stages come first: their jobs are nearer to freeing memory.
    for (int stage = last_stage(); stage >= 0; --stage) {
      stages_[stage].limit = rules.live_limit[stage];
      ranks_[rules.stage_rank[stage]].stages.push_back(stage);
    }
    SumPaths();
  }

  GreedyResult Build() && {
    jobs_.resize(ranks_.size());
    Run(kNever);
    GreedyResult result{.schedule = {.micro_batches = rules_.micro_batches,
                                     .stage_rank = rules_.stage_rank,
                                     .jobs = std::move(jobs_),
                                     .weight_group = rules_.weight_group,
                                     .tuned = true,
                                     .slices = rules_.slices},
                        .busy = std::move(busy_)};
    for (const StageState& state : stages_) result.peak_live.push_back(state.peak_live);
    return result;
  }

  GreedyTime Time(double longest) && {
    constexpr double kRoundingMargin = 1 + 1e-9;
    const double update = costs_.updates.empty() ? 0 : costs_.updates[rules_.stage_rank[0]];
    const double latest_end = longest * kRoundingMargin - update;
    for (int stage = 0; stage <= last_stage(); ++stage) {
      const int rank = rules_.stage_rank[stage], first = ranks_[rank].stages.back();
      if (EarliestEnd(stage, stages_[stage].lead) > latest_end ||
          stages_[first].lead + WorkLeft(rank) > latest_end)
        return {kNever, 0};
    }
    return {Run(latest_end) ? StepTime(busy_, costs_) : kNever, started_};
  }

 private:
  // What a stage receives from one of its neighbours.
  struct Inbox {
    std::vector<double> arrivals;  // by turn, over a free link; `kNever` until they are known
    int taken = 0;                 // by the jobs that have started
    int route = 0;                 // in `next_arrival_`; 0 if no buffer is in the way
  };
  struct StageState {
    Inbox inputs, gradients;
    int weight_grads = 0;  // jobs started
    int limit = 0, peak_live = 0;
    // The least that a micro-batch takes up to this stage's F, from then to the end of its I, and from then
    // to the end of the first stage's W.
    double lead = 0, round_trip = 0, tail = 0;

    int live() const { return inputs.taken - weight_grads; }
    bool has_weight_grad() const { return weight_grads < gradients.taken; }
  };
  struct RankState {
    std::vector<int> stages;
    Job last_job{.stage = kNone};
    bool owes_forward = false;
  };

  int last_stage() const { return static_cast<int>(stages_.size()) - 1; }

  double Latency(int from, int to) const {
    return rules_.stage_rank[from] == rules_.stage_rank[to] ? 0 : costs_.latency;
  }

  double LeastWeightGrad(int stage) const {
    const StageCost& cost = costs_.stages[stage];
    return cost.weight_grad - cost.merge_saving * (rules_.weight_group > 1 ? 1 : 0);
  }

  // The least that `count` jobs take, one turn after another.
  double Least(int count, double mean, double growth) const {
    return count * mean - (rules_.slices == 1 ? 0 : count % rules_.slices * growth / 2);
  }
  double LeastForwards(int stage, int count = 1) const {
    return Least(count, costs_.stages[stage].forward, costs_.stages[stage].forward_growth);
  }
  double LeastInputGrads(int stage, int count = 1) const {
    return Least(count, costs_.stages[stage].input_grad, costs_.stages[stage].input_grad_growth);
  }

  void SumPaths() {
    stages_[0].tail = LeastWeightGrad(0);
    for (int stage = 1; stage <= last_stage(); ++stage) {
      const double latency = Latency(stage - 1, stage);
      stages_[stage].lead = stages_[stage - 1].lead + LeastForwards(stage - 1) + latency;
      stages_[stage].tail = stages_[stage - 1].tail + LeastInputGrads(stage - 1) + latency;
    }
    for (int stage = last_stage(); stage >= 0; --stage) {
      stages_[stage].round_trip =
          LeastForwards(stage) + LeastInputGrads(stage) +
          (stage == last_stage() ? 0 : 2 * Latency(stage, stage + 1) + stages_[stage + 1].round_trip);
    }
  }

  double WorkLeft(int rank) const {
    double work = 0;
    for (const int stage : ranks_[rank].stages) {
      const StageState& state = stages_[stage];
      work += LeastForwards(stage, rules_.units() - state.inputs.taken) +
              LeastInputGrads(stage, rules_.units() - state.gradients.taken) +
              (rules_.units() - state.weight_grads) * LeastWeightGrad(stage);
    }
    return work;
  }

  // A bound on the last job's end, if the next F of `stage` starts at `now` or later. Its last F needs a
  // slot, and each slot serves one micro-batch a round trip.
  double EarliestEnd(int stage, double now) const {
    const StageState& state = stages_[stage];
    const int forwards = rules_.units() - state.inputs.taken;
    const int to_free = rules_.units() - state.limit, turns = (forwards - 1) / state.limit;
    const double weight_grads = std::max(0, to_free - state.weight_grads) * LeastWeightGrad(stage);
    const double last_forward =
        std::max(LeastForwards(stage, forwards - 1) +
                     LeastInputGrads(stage, std::max(0, to_free - state.gradients.taken)) + weight_grads,
                 turns * (state.round_trip + LeastWeightGrad(stage)));
    const double last_input_grad = LeastForwards(stage, forwards) + weight_grads +
                                   LeastInputGrads(stage, rules_.units() - state.gradients.taken);
    return now + std::max(last_forward + state.round_trip, last_input_grad) + state.tail;
  }

  void OpenInboxes() {
    std::map<std::pair<int, int>, int> routes;
    const auto open = [&](Inbox& inbox, int from, int to) {
      inbox.arrivals.assign(rules_.units() + 1, kNever);
      if (!rules_.buffered || from < 0 || from > last_stage()) return;
      const std::pair route(rules_.stage_rank[from], rules_.stage_rank[to]);
      if (route.first != route.second)
        inbox.route = routes.emplace(route, static_cast<int>(routes.size()) + 1).first->second;
    };
    for (int stage = 0; stage <= last_stage(); ++stage) {
      open(stages_[stage].inputs, stage - 1, stage);
      open(stages_[stage].gradients, stage + 1, stage);
    }
    std::fill_n(stages_[0].inputs.arrivals.begin(), rules_.units(), 0.0);
    next_arrival_.resize(routes.size() + 1);
  }

  // False if it gave up, because the last job would end after `latest_end`.
  bool Run(double latest_end) {
    constexpr int kForwardsBetweenBounds = 8;
    OpenInboxes();
    wake_ups_.Set(rules_.stage_rank[0], 0);
    for (int rank = wake_ups_.first(); wake_ups_.TimeOf(rank) < kNever; rank = wake_ups_.first()) {
      const double now = wake_ups_.TimeOf(rank);
      if (const Job job = Choose(rank, now); job.stage != kNone) {
        if (job.IsForward() && job.turn() % kForwardsBetweenBounds == 0 &&
            std::max(EarliestEnd(job.stage, now), now + WorkLeft(rank)) > latest_end)
          return false;
        Start(job, now);
        if (job.kind == JobKind::kWeightGrad && NextOf(stages_[job.stage].inputs) <= now)
          FinishGroup(job.stage);
      }
      wake_ups_.Set(rank, std::max(busy_[rank].end, NextReady(rank)));
    }
    return true;
  }

  double NextOf(const Inbox& inbox) const {
    return std::max(inbox.arrivals[inbox.taken], next_arrival_[inbox.route]);
  }

  // When `rank` has something to start, by the messages that have been sent so far.
  double NextReady(int rank) const {
    double ready = kNever;
    for (const int stage : ranks_[rank].stages) {
      const StageState& state = stages_[stage];
      if (state.has_weight_grad()) return 0;
      ready = std::min(ready, NextOf(state.gradients));
      if (state.live() < state.limit) ready = std::min(ready, NextOf(state.inputs));
    }
    return ready;
  }

  // Its stage is `kNone` if no job is ready.
  Job Choose(int rank, double now) const {
    int backward = kNone, forward = kNone, full = kNone, filler = kNone;
    for (const int stage : ranks_[rank].stages) {
      const StageState& state = stages_[stage];
      const bool has_input = NextOf(state.inputs) <= now;
      if (backward == kNone && NextOf(state.gradients) <= now) backward = stage;
      if (forward == kNone && has_input && state.live() < state.limit) forward = stage;
      if (!state.has_weight_grad()) continue;
      if (full == kNone && has_input) full = stage;
      // A group of W jobs is finished before another stage's is started.
      if (filler == kNone || IsInsideGroup(state.weight_grads)) filler = stage;
    }
    const bool yields = rules_.alternate && ranks_[rank].owes_forward && (forward != kNone || full != kNone);
    if (backward != kNone && !yields)
      return JobAt(backward, JobKind::kInputGrad, stages_[backward].gradients.taken);
    if (forward != kNone) return JobAt(forward, JobKind::kForward, stages_[forward].inputs.taken);
    const int stage = full != kNone ? full : filler;
    return JobAt(stage, JobKind::kWeightGrad, stage == kNone ? 0 : stages_[stage].weight_grads);
  }

  // A search makes millions, and most have no slices to divide by.
  Job JobAt(int stage, JobKind kind, int turn) const {
    return rules_.slices == 1 ? Job{stage, kind, turn} : Job::AtTurn(stage, kind, turn, rules_.slices);
  }

  bool IsInsideGroup(int micro_batch) const { return micro_batch % rules_.weight_group != 0; }

  // W jobs that make room for an F fill no gap, so a whole group runs, which can be merged.
  void FinishGroup(int stage) {
    const StageState& state = stages_[stage];
    while (state.has_weight_grad() && IsInsideGroup(state.weight_grads))
      Start({stage, JobKind::kWeightGrad, state.weight_grads}, busy_[rules_.stage_rank[stage]].end);
  }

  void Start(const Job& job, double now) {
    const int rank = rules_.stage_rank[job.stage];
    const Job before = std::exchange(ranks_[rank].last_job, job);
    const bool merges = job.kind == JobKind::kWeightGrad &&
                        before == Job{job.stage, job.kind, job.micro_batch - 1} &&
                        IsInsideGroup(job.micro_batch);
    const double end = now + costs_.stages[job.stage].Of(job, merges);
    busy_[rank] = {before.stage == kNone ? now : busy_[rank].start, end};
    ++started_;
    if (!jobs_.empty()) jobs_[rank].push_back(job);

    StageState& state = stages_[job.stage];
    if (job.kind == JobKind::kWeightGrad) {
      ++state.weight_grads;
      return;
    }
    Inbox& inbox = job.IsForward() ? state.inputs : state.gradients;
    ++inbox.taken;
    if (inbox.route != 0) next_arrival_[inbox.route] = now + costs_.latency;
    ranks_[rank].owes_forward = !job.IsForward();
    state.peak_live = std::max(state.peak_live, state.live());
    Send(job, end);
  }

  void Send(const Job& job, double end) {
    const int next = job.stage + (job.IsForward() ? 1 : -1);
    if (next > last_stage() && job.slice == job.slices - 1)  // the micro-batch turns back
      std::fill_n(&stages_[job.stage].gradients.arrivals[job.turn() - job.slice], job.slices, end);
    if (next < 0 || next > last_stage()) return;
    const double arrival = end + Latency(job.stage, next);
    (job.IsForward() ? stages_[next].inputs : stages_[next].gradients).arrivals[job.turn()] = arrival;
    const int receiver = rules_.stage_rank[next];
    if (const double time = std::max(arrival, busy_[receiver].end); time < wake_ups_.TimeOf(receiver))
      wake_ups_.Set(receiver, time);
  }

  const GreedyRules& rules_;
  const Costs& costs_;
  std::vector<StageState> stages_;
  std::vector<RankState> ranks_;
  WakeUps wake_ups_;
  std::vector<double> next_arrival_;  // the earliest, by route, once its buffer is emptied
  std::vector<Span> busy_;
  std::vector<std::vector<Job>> jobs_;  // by rank; empty if only the time is wanted
  int64_t started_ = 0;
};

}  // namespace

GreedyResult ScheduleGreedily(const GreedyRules& rules, const Costs& costs) {
  return GreedyScheduler(rules, costs).Build();
}

GreedyTime TimeGreedily(const GreedyRules& rules, const Costs& costs, double longest) {
  return GreedyScheduler(rules, costs).Time(longest);
}

}  // namespace eagerpipe
