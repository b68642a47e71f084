#pragma once

#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "comm/link.h"

namespace eagerpipe {

// A direction between two ranks.
struct Route {
  int from = 0, to = 0;
  auto operator<=>(const Route&) const = default;
};

// One rank's ends of all links of a run.
class Links {
 public:
  // `peers` and `device` outlive this.
  Links(Peers& peers, Device& device, Transport transport, int64_t usual_message_bytes)
      : peers_(peers),
        device_(device),
        transport_(std::move(transport)),
        usual_message_bytes_(usual_message_bytes) {}
  ~Links();

  // Collective, with the same `routes` on both ends of each. Connects those that are new, and says whether
  // any rank had one. Each link proves itself on patterned data, so nothing is left to connect on first use.
  // A link that fails ends the process.
  bool Connect(const std::set<Route>& routes);

  // This rank is one end of `route`.
  Link& On(const Route& route);

  // `Link::Flush` on all of them.
  bool Flush();

  bool needs_global_order() const { return needs_global_order_; }

  // How long a message of the usual size took on the slowest link into this rank.
  Seconds slowest_arrival() const { return slowest_arrival_; }

 private:
  struct Entry {
    Route route;
    std::unique_ptr<Link> link;
  };

  Peers& peers_;
  Device& device_;
  Transport transport_;
  int64_t usual_message_bytes_;
  bool needs_global_order_ = false;
  Seconds slowest_arrival_{0};
  std::vector<Entry> entries_;  // in the order of connection
};

}  // namespace eagerpipe
