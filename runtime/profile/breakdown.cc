#include "runtime/profile/breakdown.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <utility>

namespace eagerpipe {
namespace {

ComputeKind ComputeKindOf(JobKind kind) {
  switch (kind) {
    case JobKind::kForward:
      return ComputeKind::kForward;
    case JobKind::kBackward:
      return ComputeKind::kBackward;
    case JobKind::kInputGrad:
      return ComputeKind::kInputGrad;
    case JobKind::kWeightGrad:
      return ComputeKind::kWeightGrad;
  }
  std::abort();
}

Traffic TrafficOf(Payload payload) {
  switch (payload) {
    case Payload::kActivation:
      return Traffic::kActivations;
    case Payload::kGradient:
      return Traffic::kGradients;
    case Payload::kTiedWeight:
    case Payload::kTiedGradient:
      return Traffic::kTiedWeights;
    case Payload::kGradReduce:
      return Traffic::kDataParallel;
  }
  std::abort();
}

Traffic TrafficOf(GroupKind group) {
  switch (group) {
    case GroupKind::kTensorParallel:
      return Traffic::kTensorParallel;
    case GroupKind::kDataParallel:
      return Traffic::kDataParallel;
  }
  std::abort();
}

// Goes through a step, counting the spans of each kind that are open.
class StepSweep {
 public:
  void AddWork(ComputeKind work, Span span) { Add(work_[static_cast<int>(work)], span); }
  void AddTraffic(Traffic traffic, Span span) { Add(traffic_[static_cast<int>(traffic)], span); }
  void AddReading(Span span) { Add(reading_, span); }
  void AddCollective(Span span) { Add(in_collective_, span); }

  StepTiming Over(Span whole) {
    std::ranges::sort(edges_, {}, &Edge::time);
    StepTiming timing{.step_ms = LengthOf(whole)};
    double reached = whole.start;
    for (const Edge& edge : edges_) {
      if (const double time = std::min(edge.time, whole.end); time > reached)
        Count(time - std::exchange(reached, time), timing);
      *edge.open += edge.change;
    }
    timing.idle_ms += whole.end - reached;
    return timing;
  }

 private:
  struct Edge {
    double time;
    int* open;
    int change;
  };

  void Add(int& open, Span span) {
    if (span.end > span.start) edges_.insert(edges_.end(), {{span.start, &open, 1}, {span.end, &open, -1}});
  }

  void Count(double time, StepTiming& timing) const {
    const auto is_open = [](int spans) { return spans > 0; };
    const size_t work = std::ranges::find_if(work_, is_open) - work_.begin();
    const bool computes = work < work_.size() && in_collective_ == 0;
    const auto on_the_wire = static_cast<double>(std::ranges::count_if(traffic_, is_open));
    if (computes) {
      timing.compute_ms += time;
      timing.compute[work] += time;
    }
    if (on_the_wire > 0) {
      (computes ? timing.hidden_comm_ms : timing.exposed_comm_ms) += time;
      for (size_t kind = 0; kind < traffic_.size(); ++kind)
        (computes ? timing.hidden : timing.exposed)[kind] += is_open(traffic_[kind]) ? time / on_the_wire : 0;
    } else if (!computes) {
      timing.idle_ms += time;
      if (in_collective_ > 0) timing.collective_wait_ms += time;
      if (in_collective_ == 0 && reading_ > 0) timing.data_wait_ms += time;
    }
  }

  std::array<int, kComputeNames.size()> work_{};
  std::array<int, kTrafficNames.size()> traffic_{};
  int reading_ = 0, in_collective_ = 0;
  std::vector<Edge> edges_;
};

}  // namespace

StepTiming BreakDown(const RankStep& step, const Plan& plan, int rank) {
  const RankPlan& mine = plan.ranks[rank];
  StepSweep sweep;
  for (size_t task = 0; task < step.tasks.size(); ++task) {
    sweep.AddWork(task < mine.jobs.size() ? ComputeKindOf(mine.jobs[task].job.kind) : ComputeKind::kOptimizer,
                  step.tasks[task]);
  }
  for (size_t i = 0; i < step.transfers.size(); ++i)
    sweep.AddTraffic(TrafficOf(plan.transfers[mine.transfers[i]].payload), step.transfers[i].wire);
  for (const AlignedCollective& collective : step.collectives) {
    sweep.AddCollective(collective.span);
    sweep.AddTraffic(TrafficOf(collective.group), {collective.wire_start, collective.span.end});
  }
  sweep.AddReading(step.data);
  StepTiming timing = sweep.Over(step.whole);
  timing.step = step.step;
  return timing;
}

StepTiming MedianStep(std::vector<StepTiming> steps) {
  const auto middle = steps.begin() + std::ssize(steps) / 2;
  std::ranges::nth_element(steps, middle, {}, &StepTiming::step_ms);
  return *middle;
}

void AddTiming(const StepTiming& timing, nlohmann::ordered_json& json) {
  json.update({{"step_ms", timing.step_ms},
               {"compute_ms", timing.compute_ms},
               {"exposed_comm_ms", timing.exposed_comm_ms},
               {"idle_ms", timing.idle_ms},
               {"hidden_comm_ms", timing.hidden_comm_ms}});
  for (size_t kind = 0; kind < kComputeNames.size(); ++kind)
    json["compute_parts_ms"][kComputeNames[kind]] = timing.compute[kind];
  for (size_t kind = 0; kind < kTrafficNames.size(); ++kind) {
    json["exposed_comm_parts_ms"][kTrafficNames[kind]] = timing.exposed[kind];
    json["hidden_comm_parts_ms"][kTrafficNames[kind]] = timing.hidden[kind];
  }
  json["idle_parts_ms"] = {
      {"data", timing.data_wait_ms},
      {"collective_members", timing.collective_wait_ms},
      {"pipeline", std::max(0.0, timing.idle_ms - timing.data_wait_ms - timing.collective_wait_ms)}};
}

}  // namespace eagerpipe
