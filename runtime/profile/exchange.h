#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "comm/peers.h"

// How ranks compare their timings. All are collective; `when` is for the watchdog.
namespace eagerpipe {

// Sends each peer its bytes, and replaces them with as many from that peer.
void SwapWithPeers(Peers& peers, std::map<int, std::string>& bytes, const std::string& when);

// When something happened, and on which rank.
struct RankMoment {
  double time = 0;
  int64_t rank = 0;
};

// Replaces each moment with the latest of `members`, in log2(members) rounds.
void KeepLatest(Peers& peers, const Members& members, std::span<RankMoment> moments, const std::string& when);

// Every rank's bytes on rank 0, and nothing elsewhere.
std::vector<std::string> CollectOnFirstRank(Peers& peers, std::string mine, const std::string& when);

// What to add to this rank's `clock` to get rank 0's, from round trips along a tree. It is exactly 0 between
// ranks that read one clock, and otherwise within half the quickest round trip for each level of the tree.
double OffsetToFirstRank(Peers& peers, const std::function<double()>& clock, const std::string& when);

}  // namespace eagerpipe
