#include "comm/links.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Sends a pattern that depends on the route, and checks it at the far end. There it returns how long a
// message of the usual size takes.
absl::StatusOr<Seconds> Prove(const LinkEnd& end, Link& link, const Route& route) {
  const int64_t count = std::min(end.usual_message_bytes, kMaxNcclBufferedBytes) / 2;
  EP_ASSIGN_OR_RETURN(const Memory host_memory, end.device.Allocate(count * 2, MemoryKind::kPinnedHost));
  EP_ASSIGN_OR_RETURN(const Memory device_memory, end.device.Allocate(count * 2, MemoryKind::kDevice));
  const Tensor host{host_memory.get(), DType::kBF16, count, 1},
      data{device_memory.get(), DType::kBF16, count, 1};
  const auto pattern = [&](int64_t i) {
    return static_cast<uint16_t>((i * 2654435761 >> 13) + int64_t{route.from} * 4099 + route.to);
  };
  for (int64_t i = 0; i < count; ++i)
    host.As<uint16_t>()[i] = end.sends ? pattern(i) : static_cast<uint16_t>(~pattern(i));

  const auto filled = end.device.CreateEvent(), started = end.device.CreateEvent();
  const auto finished = end.device.CreateEvent();
  const auto stream = end.device.CreateStream(StreamPriority::kNormal);
  stream->Copy(data, host);
  stream->Record(*filled);
  const auto transfer = [&] {
    end.peers.PollUntil([&] { return link.TryEnqueue({data, filled.get(), started.get(), finished.get()}); });
    end.peers.PollUntil([&] { return link.Flush() && finished->Done(); });
  };
  transfer();
  link.Probe(data);
  if (!end.sends) stream->Copy(data, host);
  stream->Synchronize();
  // The receiver starts the clock, and the sender with it.
  Group& group = end.peers.group();
  const auto start = std::chrono::steady_clock::now();
  const auto signal =
      end.sends ? group.Receive(end.peer, kTagConnect, {}) : group.Send(end.peer, kTagConnect, {});
  end.peers.PollUntil([&] { return signal->Done(); });
  transfer();
  const Seconds taken = std::chrono::steady_clock::now() - start;
  stream->Copy(host, data);
  stream->Synchronize();
  for (int64_t i = 0; i < count; ++i) {
    if (host.As<uint16_t>()[i] != pattern(i)) {
      return absl::DataLossError(absl::StrFormat("a test message arrived with wrong data at byte %d", i * 2));
    }
  }
  return end.sends ? Seconds(0)
                   : taken * static_cast<double>(end.usual_message_bytes) / static_cast<double>(data.bytes());
}

}  // namespace

bool Links::Connect(const std::set<Route>& routes) {
  // Connecting blocks both ends, so all ranks keep one order. Even pairs first lets them work in parallel.
  std::vector<Route> order(routes.begin(), routes.end());
  std::ranges::stable_sort(order, {}, [](const Route& route) { return std::min(route.from, route.to) % 2; });
  std::array<double, 2> counts{};
  auto& [added, blocking] = counts;
  for (const Route& route : order) {
    const bool sends = route.from == peers_.rank();
    if ((!sends && route.to != peers_.rank()) || std::ranges::count(entries_, route, &Entry::route) > 0)
      continue;
    const std::string name = absl::StrFormat("the link from rank %d to rank %d", route.from, route.to);
    peers_.watchdog().Report("while connecting " + name);
    const LinkEnd end{peers_, device_, sends ? route.to : route.from, sends, usual_message_bytes_};
    absl::StatusOr<std::unique_ptr<Link>> link = transport_.connect(end);
    const absl::StatusOr<Seconds> taken = link.ok() ? Prove(end, **link, route) : link.status();
    DieIfError(WithContext(name, taken.status()));
    slowest_arrival_ = std::max(slowest_arrival_, *taken);
    ++added;
    if ((*link)->BlocksDevice()) ++blocking;
    entries_.push_back({route, *std::move(link)});
  }
  peers_.Sum(counts, "after connecting its links");
  needs_global_order_ |= blocking > 0;
  return added > 0;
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
