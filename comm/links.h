#pragma once

#include <memory>
#include <set>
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
  // Collective, with the same `routes` on every rank. Each link proves itself on patterned data, so nothing
  // is left to connect on first use. A link that fails ends the process.
  Links(Peers& peers, Device& device, const Transport& transport, const std::set<Route>& routes,
        int64_t usual_message_bytes);
  ~Links();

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

  bool needs_global_order_ = false;
  Seconds slowest_arrival_{0};
  std::vector<Entry> entries_;  // in the order of connection
};

}  // namespace eagerpipe
