#include "runtime/profile/rank_step.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "runtime/profile/exchange.h"

namespace eagerpipe {
namespace {

std::string WhenComparing(int64_t step) { return absl::StrCat("after step ", step, ", comparing timings"); }

RankStep OnCommonClock(int64_t number, const Activity& activity, Span data, double clock_offset) {
  const double start = activity.host_start + clock_offset;
  const auto moved = [=](Span span) { return Span{start + span.start, start + span.end}; };
  RankStep step{.step = number,
                .whole = moved({0, activity.step_ms}),
                .data = {data.start + clock_offset, data.end + clock_offset},
                .begin = start + activity.begin};
  for (const Span& job : activity.jobs) step.tasks.push_back(moved(job));
  step.tasks.insert(step.tasks.end(), {moved(activity.norm), moved(activity.update)});
  for (const Span& transfer : activity.transfers) step.transfers.push_back({.stream = moved(transfer)});
  for (TimedCollective collective : activity.collectives) {
    if (collective.job == kNone)
      collective.job = collective.span.start < activity.update.start ? step.norm() : step.update();
    collective.span = moved(collective.span);
    step.collectives.push_back({collective});
  }
  return step;
}

// The sender tells when it began, and the receiver when its buffer was free and when the data had arrived.
void FindWireTimes(RankStep& step, const Plan& plan, const Members& pipeline, Peers& peers) {
  const int me = pipeline.IndexOf(peers.rank());
  const std::vector<int>& ids = plan.ranks[me].transfers;
  const auto peer_of = [&](const Transfer& transfer) {
    return pipeline.RankAt(transfer.from == me ? transfer.to : transfer.from);
  };
  std::vector<Span> mine(ids.size());
  std::map<int, std::string> told;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Transfer& transfer = plan.transfers[ids[i]];
    if (transfer.is_grad_reduce()) continue;
    mine[i] = step.transfers[i].stream;
    if (transfer.to == me)
      mine[i].start = transfer.receive_after == kNone ? step.begin : step.tasks[transfer.receive_after].end;
    told[peer_of(transfer)] += PackValues<Span>({&mine[i], 1});
  }
  SwapWithPeers(peers, told, WhenComparing(step.step));

  struct Neighbour {
    std::vector<Span> spans;
    size_t next = 0;
    std::array<double, 2> last_arrival{};  // of its messages, and of ours
  };
  std::map<int, Neighbour> neighbours;
  for (const auto& [peer, bytes] : told) neighbours[peer].spans = UnpackValues<Span>(bytes);
  for (size_t i = 0; i < ids.size(); ++i) {
    const Transfer& transfer = plan.transfers[ids[i]];
    if (transfer.is_grad_reduce()) continue;
    Neighbour& neighbour = neighbours[peer_of(transfer)];
    const bool sends = transfer.from == me;
    const Span theirs = neighbour.spans[neighbour.next++];
    const Span &sender = sends ? mine[i] : theirs, &receiver = sends ? theirs : mine[i];
    const double could_start = std::min(std::max(sender.start, receiver.start), receiver.end);
    const double previous = std::exchange(neighbour.last_arrival[sends ? 1 : 0], receiver.end);
    AlignedTransfer& aligned = step.transfers[i];
    aligned.wire = {std::max(could_start, previous), receiver.end};
    aligned.latency = receiver.end - could_start;
    aligned.waited_for_buffer = receiver.start > sender.start;
  }
}

Members MembersOf(GroupKind group, const Grid& grid, int rank) {
  switch (group) {
    case GroupKind::kTensorParallel:
      return grid.TpGroupOf(rank);
    case GroupKind::kDataParallel:
      return grid.DpGroupOf(rank);
  }
  std::abort();
}

// Finds which member of `group` was the last to start each collective, and when it did.
void FindLastMembers(RankStep& step, const Plan& plan, GroupKind group, const Grid& grid, Peers& peers) {
  // Calls `each` with the rank's own span, and where the answers go.
  const auto visit = [&](auto each) {
    for (AlignedCollective& collective : step.collectives) {
      if (collective.group == group) each(collective.span, collective.wire_start, collective.last_rank);
    }
    const std::vector<int>& ids = plan.ranks[grid.PlaceOf(peers.rank()).pp_rank].transfers;
    for (size_t i = 0; i < ids.size() && group == GroupKind::kDataParallel; ++i) {
      if (!plan.transfers[ids[i]].is_grad_reduce()) continue;
      AlignedTransfer& reduce = step.transfers[i];
      reduce.wire = reduce.stream;
      each(reduce.stream, reduce.wire.start, reduce.last_rank);
    }
  };
  std::vector<RankMoment> starts;
  visit([&](const Span& own, double&, int&) { starts.push_back({own.start, peers.rank()}); });
  KeepLatest(peers, MembersOf(group, grid, peers.rank()), starts, WhenComparing(step.step));
  visit([latest = starts.begin()](const Span& own, double& wire_start, int& last_rank) mutable {
    wire_start = std::min(latest->time, own.end);
    last_rank = static_cast<int>(latest++->rank);
  });
}

}  // namespace

std::span<const AlignedCollective> RankStep::CollectivesIn(int task) const {
  const auto found = std::ranges::equal_range(collectives, task, {}, &AlignedCollective::job);
  return {found.begin(), found.end()};
}

RankStep AlignStep(int64_t step, const Activity& activity, Span data, double clock_offset, const Plan& plan,
                   const Grid& grid, Peers& peers) {
  RankStep aligned = OnCommonClock(step, activity, data, clock_offset);
  FindWireTimes(aligned, plan, grid.PipelineOf(peers.rank()), peers);
  for (const GroupKind group : {GroupKind::kTensorParallel, GroupKind::kDataParallel})
    FindLastMembers(aligned, plan, group, grid, peers);
  return aligned;
}

GridStep CollectStep(const RankStep& mine, Peers& peers) {
  GridStep all(peers.rank() == 0 ? peers.size() : 0, {.step = mine.step});
  const auto collect = [&]<typename Value>(const std::vector<Value>& values, auto fill) {
    const std::vector<std::string> bytes =
        CollectOnFirstRank(peers, PackValues<Value>(values), WhenComparing(mine.step));
    for (size_t rank = 0; rank < all.size(); ++rank) fill(all[rank], UnpackValues<Value>(bytes[rank]));
  };
  collect(mine.transfers, [](RankStep& step, auto values) { step.transfers = std::move(values); });
  collect(mine.collectives, [](RankStep& step, auto values) { step.collectives = std::move(values); });
  collect(mine.tasks, [](RankStep& step, auto values) { step.tasks = std::move(values); });
  collect(std::vector{mine.whole, mine.data, Span{mine.begin}}, [](RankStep& step, const auto& spans) {
    step.whole = spans[0];
    step.data = spans[1];
    step.begin = spans[2].start;
  });
  return all;
}

GridStep CollectMedianStep(const std::vector<RankStep>& steps, Peers& peers) {
  std::vector<int> order(steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int index) { return LengthOf(steps[index].whole); });
  double median = peers.rank() == 0 ? order[order.size() / 2] : 0;
  peers.Sum({&median, 1}, WhenComparing(steps.back().step));
  return CollectStep(steps[static_cast<size_t>(median)], peers);
}

}  // namespace eagerpipe
