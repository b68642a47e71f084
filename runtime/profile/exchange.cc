#include "runtime/profile/exchange.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"

namespace eagerpipe {
namespace {

// Blocking messages. They share the tag of the collectives of `Peers`, which come in the same order on all
// ranks.
class Courier {
 public:
  Courier(Peers& peers, const std::string& when) : peers_(peers), when_(when) {}

  template <typename Values>
  std::unique_ptr<Request> StartSending(int peer, const Values& values) {
    return peers_.group().Send(peer, kTagCollective, std::as_bytes(std::span(values)));
  }

  void Finish(int peer, Request& request) {
    peers_.Await(absl::StrCat(when_, ", waiting for rank ", peer), [&] { return request.Done(); });
  }

  template <typename Values>
  void Send(int peer, const Values& values) {
    Finish(peer, *StartSending(peer, values));
  }

  template <typename Values>
  void Receive(int peer, Values& values) {
    Finish(peer, *peers_.group().Receive(peer, kTagCollective, std::as_writable_bytes(std::span(values))));
  }

 private:
  Peers& peers_;
  const std::string& when_;
};

}  // namespace

void SwapWithPeers(Peers& peers, std::map<int, std::string>& bytes, const std::string& when) {
  Courier courier(peers, when);
  const std::map<int, std::string> outgoing = bytes;
  std::map<int, std::unique_ptr<Request>> sends;
  for (const auto& [peer, mine] : outgoing) sends[peer] = courier.StartSending(peer, mine);
  for (auto& [peer, theirs] : bytes) courier.Receive(peer, theirs);
  for (const auto& [peer, send] : sends) courier.Finish(peer, *send);
}

void KeepLatest(Peers& peers, const Members& members, std::span<RankMoment> moments,
                const std::string& when) {
  Courier courier(peers, when);
  const int me = members.IndexOf(peers.rank());
  std::vector<RankMoment> theirs(moments.size());
  for (int distance = 1; distance < members.count && !moments.empty(); distance *= 2) {
    const int next = members.RankAt((me + distance) % members.count);
    const auto send = courier.StartSending(next, moments);
    courier.Receive(members.RankAt((me - distance + members.count) % members.count), theirs);
    courier.Finish(next, *send);
    for (size_t i = 0; i < moments.size(); ++i) {
      if (std::pair(theirs[i].time, theirs[i].rank) > std::pair(moments[i].time, moments[i].rank))
        moments[i] = theirs[i];
    }
  }
}

std::vector<std::string> CollectOnFirstRank(Peers& peers, std::string mine, const std::string& when) {
  Courier courier(peers, when);
  std::array length = {mine.size()};
  if (peers.rank() != 0) {
    courier.Send(0, length);
    courier.Send(0, mine);
    return {};
  }
  std::vector<std::string> all;
  all.push_back(std::move(mine));
  for (int rank = 1; rank < peers.size(); ++rank) {
    courier.Receive(rank, length);
    courier.Receive(rank, all.emplace_back(length[0], '\0'));
  }
  return all;
}

double OffsetToFirstRank(Peers& peers, const std::function<double()>& clock, const std::string& when) {
  constexpr int kRoundTrips = 6;
  Courier courier(peers, when);
  const int me = peers.rank();
  std::array<double, 2> answer{};  // the parent's time, and its offset
  double offset = 0;
  if (me != 0) {
    const int parent = me & (me - 1);
    double highest = std::numeric_limits<double>::infinity(), lowest = -highest;
    for (int trip = 0; trip < kRoundTrips; ++trip) {
      const double asked = clock();
      courier.Send(parent, answer);
      courier.Receive(parent, answer);
      highest = std::min(highest, answer[0] - asked);
      lowest = std::max(lowest, answer[0] - clock());
    }
    offset = answer[1] + (lowest <= 0 && highest >= 0 ? 0 : (lowest + highest) / 2);
  }
  // The children with the largest subtrees come first.
  for (int distance = me == 0 ? 1 << 30 : (me & -me) / 2; distance > 0; distance /= 2) {
    for (int trip = 0; trip < kRoundTrips && distance < peers.size() - me; ++trip) {
      courier.Receive(me + distance, answer);
      courier.Send(me + distance, std::array{clock(), offset});
    }
  }
  return offset;
}

}  // namespace eagerpipe
