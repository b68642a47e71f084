#include "runtime/profile/critical_path.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

namespace eagerpipe {
namespace {

Cause CauseOf(GroupKind group) {
  switch (group) {
    case GroupKind::kTensorParallel:
      return Cause::kTensorParallel;
    case GroupKind::kDataParallel:
      return Cause::kDataParallel;
  }
  std::abort();
}

// Walks back from the end of rank 0's step, and gives each stretch of time to a cause.
class PathWalk {
 public:
  PathWalk(const ProfiledRun& run, const GridStep& step)
      : run_(run), plan_(run.plan()), step_(step), places_(plan_.transfers.size()), time_(step[0].whole.end) {
    for (int rank = 0; rank < std::ssize(plan_.ranks); ++rank) {
      std::map<std::pair<int, int>, int> last;  // by route
      for (int index = 0; const int id : plan_.ranks[rank].transfers) {
        const Transfer& transfer = plan_.transfers[id];
        if (transfer.from == rank) places_[id].at_sender = index;
        if (transfer.to == rank) places_[id].at_receiver = index;
        places_[id].previous =
            std::exchange(last.try_emplace({transfer.from, transfer.to}, kNone).first->second, id);
        ++index;
      }
    }
  }

  std::vector<PathSegment> Walk() && {
    Node node = Task(0, step_[0].update());
    while (node.index != kNone) node = node.is_transfer ? ThroughTransfer(node) : ThroughTask(node);
    ThroughStart(node.rank);
    std::ranges::reverse(segments_);
    return std::move(segments_);
  }

 private:
  // A task of a rank, a transfer of the plan in that rank's pipeline, or for kNone the rank's start.
  struct Node {
    int rank, index;
    double end;
    bool is_transfer = false;
  };

  struct Place {
    int at_sender = 0, at_receiver = 0;  // in their lists
    int previous = kNone;                // on the same stream
  };

  Node Task(int rank, int index) const {
    return {rank, index, index == kNone ? step_[rank].begin : step_[rank].tasks[index].end};
  }

  const AlignedTransfer& EndAt(int rank, int id) const {
    const bool receives = plan_.transfers[id].to == run_.PipelineRank(rank);
    return step_[rank].transfers[receives ? places_[id].at_receiver : places_[id].at_sender];
  }

  // Transfer `id`, ending when it does on the stream of `rank`.
  Node TransferAt(int rank, int id) const { return {rank, id, EndAt(rank, id).stream.end, true}; }

  // What the end of transfer `id` on `rank` waits for.
  Node Before(int rank, int id) const {
    const Prerequisite before = PrerequisiteOf(plan_, plan_.transfers[id], run_.PipelineRank(rank));
    return before.transfer != kNone ? TransferAt(rank, before.transfer) : Task(rank, before.job);
  }

  // The node that ended last before `time_`. One that ended later cannot have caused the wait.
  Node Latest(const std::vector<Node>& nodes) const {
    constexpr double kSlackMs = 1e-3;
    return std::ranges::max(nodes, {}, [&](const Node& node) {
      return node.end <= time_ + kSlackMs ? std::pair(1, node.end) : std::pair(0, -node.end);
    });
  }

  // Attributes the time from `start` to `time_` to a cause, and moves `time_` back to `start`.
  void Blame(Cause cause, int rank, double start, int detail = kNone) {
    start = std::max(start, step_[0].whole.start);
    if (start < time_) segments_.push_back({cause, rank, detail, {start, std::exchange(time_, start)}});
  }

  Node ThroughTask(const Node& node) {
    int rank = node.rank;
    const int task = node.index, norm = step_[rank].norm();
    const RankPlan& mine = run_.PlanOf(rank);
    const Cause work = task < norm ? Cause::kStage : Cause::kOptimizer;
    const int stage = task < norm ? mine.jobs[task].job.stage : kNone;
    Blame(Cause::kHost, rank, step_[rank].tasks[task].end);
    for (auto i = std::ssize(step_[rank].CollectivesIn(task)) - 1; i >= 0; --i) {
      const AlignedCollective& collective = step_[rank].CollectivesIn(task)[i];
      if (collective.wire_start >= time_) continue;
      Blame(work, rank, collective.span.end, stage);
      Blame(CauseOf(collective.group), rank, collective.wire_start);
      rank = collective.last_rank;
    }
    Blame(work, rank, step_[rank].tasks[task].start, stage);

    std::vector<Node> awaited = {Task(rank, task - 1)};
    if (task < norm) {
      mine.jobs[task].ForEachAwaitedTransfer([&](int id) { awaited.push_back(TransferAt(rank, id)); });
    } else if (task == norm) {
      for (const int id : mine.transfers) awaited.push_back(TransferAt(rank, id));
    } else {
      for (int other = 0; other < std::ssize(step_); ++other)
        awaited.push_back(Task(other, step_[other].norm()));
    }
    return Latest(awaited);
  }

  Node ThroughTransfer(const Node& node) {
    const int id = node.index, previous = places_[id].previous;
    const Transfer& transfer = plan_.transfers[id];
    const AlignedTransfer& timed = EndAt(node.rank, id);
    Blame(Cause::kHost, node.rank, node.end);
    if (transfer.is_grad_reduce()) {
      Blame(Cause::kDataParallel, node.rank, timed.wire.start);
      return BeforeGradReduce(timed.last_rank, id);
    }
    const int sender = run_.Neighbour(node.rank, transfer.from),
              receiver = run_.Neighbour(node.rank, transfer.to);
    Blame(Cause::kLink, receiver, timed.wire.start, sender);
    std::vector<Node> awaited = {Before(sender, id), Before(receiver, id)};
    if (previous != kNone) awaited.push_back(TransferAt(receiver, previous));
    return Latest(awaited);
  }

  // A gradient reduction waits for one layer of a job, and layers are not timed. So it is taken to follow the
  // job, unless it started right after the previous reduction.
  Node BeforeGradReduce(int rank, int id) const {
    const Node job = Before(rank, id);
    if (places_[id].previous == kNone) return job;
    const Node reduce = TransferAt(rank, places_[id].previous);
    const bool queued =
        reduce.end > job.end || time_ - reduce.end < 0.1 * LengthOf(EndAt(rank, reduce.index).wire);
    return queued ? reduce : job;
  }

  // No rank starts before every rank has read its batch, and its own last update has ended.
  void ThroughStart(int rank) {
    const auto reader =
        std::ranges::max_element(step_, {}, [](const RankStep& step) { return step.data.end; });
    if (reader->data.end > step_[rank].whole.start) {
      Blame(Cause::kHost, rank, reader->data.end);
      Blame(Cause::kData, static_cast<int>(reader - step_.begin()), reader->data.start);
    }
    Blame(Cause::kHost, rank, step_[rank].whole.start);
    Blame(Cause::kOptimizer, rank, step_[0].whole.start);
  }

  const ProfiledRun& run_;
  const Plan& plan_;
  const GridStep& step_;
  std::vector<Place> places_;  // by transfer
  double time_;                // all after it has been given to a cause
  std::vector<PathSegment> segments_;
};

}  // namespace

std::vector<PathSegment> CriticalPath(const ProfiledRun& run, const GridStep& step) {
  return PathWalk(run, step).Walk();
}

std::array<double, kCauseNames.size()> TimeByCause(const std::vector<PathSegment>& path) {
  std::array<double, kCauseNames.size()> times{};
  for (const PathSegment& segment : path) times[static_cast<int>(segment.cause)] += LengthOf(segment.span);
  return times;
}

}  // namespace eagerpipe
