#include "runtime/profile/critical_path.h"

#include <algorithm>
#include <map>
#include <utility>

namespace eagerpipe {
namespace {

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

  std::vector<PathPiece> Walk() && {
    Node node = Block(0, step_[0].update());
    while (node.index != kNone) node = node.is_transfer ? ThroughTransfer(node) : ThroughBlock(node);
    ThroughStart(node.rank);
    std::ranges::reverse(pieces_);
    return std::move(pieces_);
  }

 private:
  // A block of a rank, a transfer of the plan in that rank's pipeline, or for kNone the rank's start.
  struct Node {
    int rank, index;
    double end;
    bool is_transfer = false;
  };

  struct Place {
    int at_sender = 0, at_receiver = 0;  // in their lists
    int previous = kNone;                // on the same stream
  };

  Node Block(int rank, int index) const {
    return {rank, index, index == kNone ? step_[rank].begin : step_[rank].blocks[index].end};
  }

  const AlignedTransfer& EndAt(int rank, int id) const {
    const bool receives = plan_.transfers[id].to == run_.PipelineRank(rank);
    return step_[rank].transfers[receives ? places_[id].at_receiver : places_[id].at_sender];
  }

  // As far as `rank` has to wait for it.
  Node TransferAt(int rank, int id) const { return {rank, id, EndAt(rank, id).stream.end, true}; }

  // What ended after the present cannot have held it up.
  Node Latest(const std::vector<Node>& nodes) const {
    constexpr double kSlackMs = 1e-3;
    return std::ranges::max(nodes, {}, [&](const Node& node) {
      return node.end <= time_ + kSlackMs ? std::pair(1, node.end) : std::pair(0, -node.end);
    });
  }

  // Gives the time back to `start` to a cause.
  void Blame(Cause cause, int rank, double start, int detail = kNone) {
    start = std::max(start, step_[0].whole.start);
    if (start < time_) pieces_.push_back({cause, rank, detail, {start, std::exchange(time_, start)}});
  }

  Node ThroughBlock(const Node& node) {
    int rank = node.rank;
    const int block = node.index, norm = step_[rank].norm();
    const RankPlan& mine = run_.PlanOf(rank);
    const Cause work = block < norm ? Cause::kStage : Cause::kOptimizer;
    const int stage = block < norm ? mine.jobs[block].job.stage : kNone;
    Blame(Cause::kHost, rank, step_[rank].blocks[block].end);
    for (auto i = std::ssize(step_[rank].CollectivesIn(block)) - 1; i >= 0; --i) {
      const AlignedCollective& collective = step_[rank].CollectivesIn(block)[i];
      if (collective.wire_start >= time_) continue;
      Blame(work, rank, collective.span.end, stage);
      Blame(collective.group == GroupKind::kTensor ? Cause::kTensorGroup : Cause::kReplicas, rank,
            collective.wire_start);
      rank = collective.last_rank;
    }
    Blame(work, rank, step_[rank].blocks[block].start, stage);

    std::vector<Node> awaited = {Block(rank, block - 1)};
    if (block < norm) {
      for (const int id : mine.jobs[block].inputs) awaited.push_back(TransferAt(rank, id));
      for (const int id : mine.jobs[block].drained) awaited.push_back(TransferAt(rank, id));
    } else if (block == norm) {
      for (const int id : mine.transfers) awaited.push_back(TransferAt(rank, id));
    } else {
      for (int other = 0; other < std::ssize(step_); ++other)
        awaited.push_back(Block(other, step_[other].norm()));
    }
    return Latest(awaited);
  }

  Node ThroughTransfer(const Node& node) {
    const int id = node.index, previous = places_[id].previous;
    const Transfer& transfer = plan_.transfers[id];
    const AlignedTransfer& timed = EndAt(node.rank, id);
    Blame(Cause::kHost, node.rank, node.end);
    if (transfer.is_sum()) {
      Blame(Cause::kReplicas, node.rank, timed.wire.start);
      return BeforeSum(timed.last_rank, id);
    }
    const int sender = run_.Neighbour(node.rank, transfer.from),
              receiver = run_.Neighbour(node.rank, transfer.to);
    Blame(Cause::kLink, receiver, timed.wire.start, sender);
    std::vector<Node> awaited = {
        transfer.follows != kNone ? TransferAt(sender, transfer.follows) : Block(sender, transfer.send_after),
        Block(receiver, transfer.receive_after)};
    if (previous != kNone) awaited.push_back(TransferAt(receiver, previous));
    return Latest(awaited);
  }

  // A sum follows a part of its job that has no time of its own, unless it came right behind the sum before.
  Node BeforeSum(int rank, int id) const {
    const Node job = Block(rank, plan_.overlap() ? plan_.transfers[id].send_after : step_[rank].norm() - 1);
    if (places_[id].previous == kNone) return job;
    const Node sum = TransferAt(rank, places_[id].previous);
    const bool queued = sum.end > job.end || time_ - sum.end < 0.1 * LengthOf(EndAt(rank, sum.index).wire);
    return queued ? sum : job;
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
  std::vector<PathPiece> pieces_;
};

}  // namespace

std::vector<PathPiece> CriticalPath(const ProfiledRun& run, const GridStep& step) {
  return PathWalk(run, step).Walk();
}

std::array<double, kCauseNames.size()> TimeByCause(const std::vector<PathPiece>& path) {
  std::array<double, kCauseNames.size()> times{};
  for (const PathPiece& piece : path) times[static_cast<int>(piece.cause)] += LengthOf(piece.span);
  return times;
}

}  // namespace eagerpipe
