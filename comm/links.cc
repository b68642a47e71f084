#include "comm/links.h"

#include <glog/logging.h>

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

// Sends a pattern that depends on the route, and checks it at the far end.
absl::Status Prove(const LinkEnd& end, Link& link, const Route& route) {
  const int64_t count = std::min<int64_t>(CeilDiv(end.usual_message_bytes, 4), 1 << 20);
  EP_ASSIGN_OR_RETURN(const Memory host_memory, end.device.Allocate(count * 4, MemoryKind::kPinnedHost));
  EP_ASSIGN_OR_RETURN(const Memory device_memory, end.device.Allocate(count * 4, MemoryKind::kDevice));
  const Tensor host{host_memory.get(), DType::kI32, count, 1},
      data{device_memory.get(), DType::kI32, count, 1};
  const auto pattern = [&](int64_t i) {
    return static_cast<uint32_t>(i * 2654435761 + int64_t{route.from} * 4099 + route.to);
  };
  for (int64_t i = 0; i < count; ++i) host.As<uint32_t>()[i] = end.sends ? pattern(i) : ~pattern(i);

  const auto filled = end.device.CreateEvent(), started = end.device.CreateEvent();
  const auto finished = end.device.CreateEvent();
  const auto stream = end.device.CreateStream(StreamPriority::kNormal);
  stream->Copy(data, host);
  stream->Record(*filled);
  end.peers.PollUntil([&] { return link.TryEnqueue({data, filled.get(), started.get(), finished.get()}); });
  end.peers.PollUntil([&] { return link.Flush() && finished->Done(); });
  stream->Copy(host, data);
  stream->Synchronize();
  for (int64_t i = 0; i < count; ++i) {
    if (host.As<uint32_t>()[i] != pattern(i)) {
      return absl::DataLossError(absl::StrFormat("a test message arrived with wrong data at byte %d", i * 4));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Links::Links(Peers& peers, Device& device, const Transport& transport, const std::set<Route>& routes,
             int64_t usual_message_bytes)
    : needs_global_order_(transport.needs_global_order) {
  // Connecting blocks both ends, so all ranks keep one order. Even pairs first lets them work in parallel.
  std::vector<Route> order(routes.begin(), routes.end());
  std::ranges::stable_sort(order, {}, [](const Route& route) { return std::min(route.from, route.to) % 2; });
  for (const Route& route : order) {
    const bool sends = route.from == peers.rank();
    if (!sends && route.to != peers.rank()) continue;
    const std::string name = absl::StrFormat("the link from rank %d to rank %d", route.from, route.to);
    peers.watchdog().Report("while connecting " + name);
    const LinkEnd end{peers, device, sends ? route.to : route.from, sends, usual_message_bytes};
    absl::StatusOr<std::unique_ptr<Link>> link = transport.connect(end);
    DieIfError(WithContext(name, link.ok() ? Prove(end, **link, route) : link.status()));
    entries_.push_back({route, *std::move(link)});
  }
}

Links::~Links() {
  for (Entry& entry : entries_) entry.link.reset();  // closing may block too, so it keeps the same order
}

Link& Links::On(const Route& route) {
  const auto found = std::ranges::find(entries_, route, &Entry::route);
  CHECK(found != entries_.end());
  return *found->link;
}

bool Links::Flush() {
  bool flushed = true;
  for (Entry& entry : entries_) flushed &= entry.link->Flush();
  return flushed;
}

}  // namespace eagerpipe
