#include "scheduler/simulator.h"

#include <algorithm>
#include <limits>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

// A step's transfers, then each rank's jobs, as nodes that wait for one another.
class StepGraph {
 public:
  StepGraph(const Plan& plan, const Costs& costs, Rules rules) : plan_(plan), latency_(costs.latency) {
    // A buffered transfer spends its time on the wire before its node, which is only the delivery.
    const double delivery =
        plan.receive_time == ReceiveTime::kBuffered ? costs.latency / 1024 : costs.latency;
    nodes_.resize(plan.transfers.size(), {.duration = delivery});
    for (const RankPlan& rank : plan.ranks) {
      first_job_.push_back(static_cast<int>(nodes_.size()));
      for (const PlannedJob& planned : rank.jobs) {
        const StageCost& cost = costs.stages[planned.job.stage];
        nodes_.push_back({.duration = cost.Of(planned.job, /*merged=*/planned.merged == 0)});
      }
    }
    for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
      AddRankEdges(rank, rules);
      AddGradReduces(rank, costs);
    }
    for (int id = 0; id < std::ssize(plan.transfers); ++id) {
      const Transfer& transfer = plan.transfers[id];
      if (transfer.is_grad_reduce()) continue;
      const Prerequisite send = PrerequisiteOf(plan, transfer, transfer.from);
      if (send.transfer != kNone) AddEdge(send.transfer, id);
      if (send.job != kNone) AddEdge(JobNode(transfer.from, send.job), id, costs.latency - delivery);
      const Prerequisite receive = PrerequisiteOf(plan, transfer, transfer.to);
      if (receive.job != kNone && (rules >= Rules::kSlots || plan.receive_time != ReceiveTime::kEarly))
        AddEdge(JobNode(transfer.to, receive.job), id);
    }
  }

  // Gives every node its earliest start. False if some wait for each other.
  bool Solve() {
    std::vector<int> ready;
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      if (nodes_[id].waiting_for == 0) ready.push_back(id);
    }
    for (size_t done = 0; done < ready.size(); ++done) {
      const double end = SpanOf(ready[done]).end;
      for (int edge = nodes_[ready[done]].last_edge; edge != kNone; edge = edges_[edge].previous) {
        const auto [next, previous, delay] = edges_[edge];
        nodes_[next].start = std::max(nodes_[next].start, end + delay);
        if (--nodes_[next].waiting_for == 0) ready.push_back(next);
      }
    }
    return ready.size() == nodes_.size();
  }

  // After a failed Solve: every stuck node waits for a stuck node, so following the waits closes a loop.
  std::string DescribeCycle() const {
    std::vector<int> awaited(nodes_.size(), kNone);
    int start = kNone;
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      if (nodes_[id].waiting_for == 0) continue;
      start = id;
      for (int edge = nodes_[id].last_edge; edge != kNone; edge = edges_[edge].previous)
        awaited[edges_[edge].to] = id;
    }
    for (std::vector<bool> seen(nodes_.size()); !seen[start]; start = awaited[start]) seen[start] = true;
    std::string text = "  " + Name(start);
    int id = start;
    do {
      id = awaited[id];
      absl::StrAppend(&text, "\n  waits for ", Name(id));
    } while (id != start);
    return text;
  }

  int JobNode(int rank, int position) const { return first_job_[rank] + position; }
  Span SpanOf(int id) const { return {nodes_[id].start, nodes_[id].start + nodes_[id].duration}; }

 private:
  struct Node {
    double duration = 0;
    double start = 0;
    int waiting_for = 0;
    int last_edge = kNone;
  };

  // A node's edges form a list inside one array, since a large step has millions.
  struct Edge {
    int to, previous;
    double delay;
  };

  void AddEdge(int before, int after, double delay = 0) {
    edges_.push_back(
        {after, std::exchange(nodes_[before].last_edge, static_cast<int>(edges_.size())), delay});
    ++nodes_[after].waiting_for;
  }

  void AddRankEdges(int rank, Rules rules) {
    const RankPlan& mine = plan_.ranks[rank];
    for (int position = 0; position < std::ssize(mine.jobs); ++position) {
      const int node = JobNode(rank, position);
      if (position > 0) AddEdge(node - 1, node);
      mine.jobs[position].ForEachAwaitedTransfer([&](int id) { AddEdge(id, node); },
                                                 /*reuses_slots=*/rules >= Rules::kSlots);
    }
    std::map<int, int> last_from;  // a link's buffers hold one message
    for (const int id : mine.transfers) {
      if (plan_.receive_time != ReceiveTime::kBuffered || plan_.transfers[id].from == rank) continue;
      if (const auto [last, is_first] = last_from.emplace(plan_.transfers[id].from, id); !is_first)
        AddEdge(std::exchange(last->second, id), id, latency_);
    }
    if (rules < Rules::kOneAtATime) return;
    for (size_t i = 1; i < mine.transfers.size(); ++i) AddEdge(mine.transfers[i - 1], mine.transfers[i]);
    for (int position = 0; position < std::ssize(mine.jobs) && plan_.jobs_communicate; ++position) {
      const int before = mine.jobs[position].after_transfers;
      if (before > 0) AddEdge(mine.transfers[before - 1], JobNode(rank, position));
      if (before < std::ssize(mine.transfers)) AddEdge(JobNode(rank, position), mine.transfers[before]);
    }
  }

  // A rank's gradient reductions share one stream. A job's layers are taken to last equally long.
  void AddGradReduces(int rank, const Costs& costs) {
    int previous = kNone;
    for (const PlannedJob& planned : plan_.ranks[rank].jobs) {
      const auto layers = static_cast<double>(planned.grad_reduces.size());
      for (const int id : planned.grad_reduces) {
        const Transfer& reduce = plan_.transfers[id];
        const Prerequisite before = PrerequisiteOf(plan_, reduce, rank);
        const int job = JobNode(rank, before.job);
        const double left = 1 - (reduce.piece + 1) / layers;
        nodes_[id].duration =
            costs.grad_reduces.empty() ? 0 : costs.grad_reduces[planned.job.stage][reduce.piece];
        AddEdge(job, id, before.only_its_layer ? -left * nodes_[job].duration : 0);
        if (previous != kNone) AddEdge(previous, id);
        previous = id;
      }
    }
  }

  std::string Name(int id) const {
    if (id < std::ssize(plan_.transfers)) return Describe(plan_, plan_.transfers[id]);
    const auto rank = std::ranges::upper_bound(first_job_, id) - first_job_.begin() - 1;
    return absl::StrFormat("job %s on rank %d", ToString(plan_.ranks[rank].jobs[id - first_job_[rank]].job),
                           rank);
  }

  const Plan& plan_;
  double latency_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<int> first_job_;  // node of each rank's first job
};

}  // namespace

double StepTime(const std::vector<Span>& busy, const Costs& costs) {
  double delay = 0;
  for (size_t rank = 0; rank < costs.updates.size(); ++rank)
    delay = std::max(delay, costs.updates[rank] - busy[rank].start);
  return delay + std::ranges::max(busy, {}, &Span::end).end;
}

absl::StatusOr<Timeline> Simulate(const Plan& plan, const Costs& costs, Rules rules) {
  StepGraph graph(plan, costs, rules);
  if (!graph.Solve()) {
    return absl::FailedPreconditionError("the schedule would hang:\n" + graph.DescribeCycle());
  }
  Timeline timeline;
  double busy = 0, first_start = std::numeric_limits<double>::infinity(), last_end = 0;
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    std::vector<Span>& spans = timeline.jobs.emplace_back();
    for (int position = 0; position < std::ssize(plan.ranks[rank].jobs); ++position) {
      const Span span = spans.emplace_back(graph.SpanOf(graph.JobNode(rank, position)));
      busy += span.end - span.start;
      first_start = std::min(first_start, span.start);
      last_end = std::max(last_end, span.end);
    }
  }
  for (int id = 0; id < std::ssize(plan.transfers); ++id) timeline.transfers.push_back(graph.SpanOf(id));
  timeline.makespan = last_end - first_start;
  std::vector<Span> busy_spans;
  for (const std::vector<Span>& spans : timeline.jobs)
    busy_spans.push_back({spans.front().start, spans.back().end});
  for (int id = 0; id < std::ssize(plan.transfers); ++id) {
    double& end = busy_spans[plan.transfers[id].from].end;
    if (plan.transfers[id].is_grad_reduce()) end = std::max(end, timeline.transfers[id].end);
  }
  timeline.step = StepTime(busy_spans, costs);
  const double available = static_cast<double>(plan.ranks.size()) * timeline.makespan;
  timeline.bubble = available > 0 ? std::max(0.0, 1 - busy / available) : 0;
  return timeline;
}

absl::Status CheckFinishes(const Plan& plan) {
  return Simulate(plan, {.stages = std::vector<StageCost>(plan.stages())}, Rules::kOneAtATime).status();
}

}  // namespace eagerpipe
