#include "runtime/profile/link_probe.h"

#include <algorithm>

#include "runtime/base/median.h"
#include "runtime/base/status.h"
#include "runtime/base/stopwatch.h"

namespace eagerpipe {
namespace {

constexpr int64_t kProbeWords = 4 << 20, kSmallProbeWords = 64;
constexpr int kLargeRounds = 5, kSmallRounds = 51;

// One rank's end of the measurements. The two ends of a route make the same calls.
class Prober {
 public:
  Prober(Peers& peers, Device& device, Links& links, Tensor host, Tensor data)
      : peers_(peers),
        links_(links),
        host_(host),
        data_(data),
        stream_(device.CreateStream(StreamPriority::kNormal)),
        ready_(device.CreateEvent()),
        started_(device.CreateEvent()),
        finished_(device.CreateEvent()) {
    stream_->Record(*ready_);
  }

  // The times are right on the sender, and the count of wrong words on the receiver.
  LinkReport Measure(const Route& route) {
    peers_.watchdog().Report(
        absl::StrFormat("while probing the link from rank %d to rank %d", route.from, route.to));
    LinkReport report{route};
    std::vector<double> small, large;
    for (int round = 0; round < kSmallRounds; ++round)
      small.push_back(RoundTripSeconds(route, kSmallProbeWords));
    for (int round = 0; round < kLargeRounds; ++round) {
      Fill(route, round);
      RoundTripSeconds(route, kSmallProbeWords);  // both ends are ready
      large.push_back(RoundTripSeconds(route, kProbeWords));
      if (route.to == peers_.rank()) report.wrong_words += CountWrong(route, round);
    }
    report.latency_us = LowerMedian(small) / 2 * 1e6;
    report.gigabytes_per_s = static_cast<double>(host_.bytes()) / LowerMedian(large) / 1e9;
    return report;
  }

 private:
  static uint32_t Pattern(const Route& route, int round, int64_t index) {
    return static_cast<uint32_t>((index + 1) * (2654435761 + int64_t{2} * round) +
                                 int64_t{route.from} * 4099 + route.to);
  }

  void Fill(const Route& route, int round) {
    const uint32_t flip = route.from == peers_.rank() ? 0 : ~0U;
    for (int64_t i = 0; i < kProbeWords; ++i) host_.As<uint32_t>()[i] = Pattern(route, round, i) ^ flip;
    stream_->Copy(data_, host_);
    stream_->Record(*ready_);
    stream_->Synchronize();
  }

  int64_t CountWrong(const Route& route, int round) {
    stream_->Copy(host_, data_);
    stream_->Synchronize();
    int64_t wrong = 0;
    for (int64_t i = 0; i < kProbeWords; ++i)
      wrong += host_.As<uint32_t>()[i] != Pattern(route, round, i) ? 1 : 0;
    return wrong;
  }

  // A message of `words`, and a small one back.
  double RoundTripSeconds(const Route& route, int64_t words) {
    const Stopwatch stopwatch;
    Transfer(route, words);
    Transfer({route.to, route.from}, kSmallProbeWords);
    return stopwatch.Milliseconds() / 1e3;
  }

  void Transfer(const Route& route, int64_t words) {
    Link& link = links_.On(route);
    peers_.PollUntil([&] {
      return link.TryEnqueue({data_.Rows(0, words), ready_.get(), started_.get(), finished_.get()});
    });
    peers_.PollUntil([&] { return link.Flush() && finished_->Done(); });
  }

  Peers& peers_;
  Links& links_;
  Tensor host_, data_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> ready_, started_, finished_;
};

}  // namespace

absl::StatusOr<std::vector<LinkReport>> ProbeLinks(Peers& peers, Device& device, const Transport& transport) {
  std::set<Route> routes;
  for (int rank = 0; rank < peers.size() && peers.size() > 1; ++rank) {
    const int next = (rank + 1) % peers.size();
    routes.insert({{rank, next}, Route{next, rank}});
  }
  const absl::StatusOr<Memory> host = device.Allocate(kProbeWords * 4, MemoryKind::kPinnedHost);
  const absl::StatusOr<Memory> data = device.Allocate(kProbeWords * 4, MemoryKind::kDevice);
  EP_RETURN_IF_ERROR(peers.Agree(host.ok() ? data.status() : host.status()));
  Links links(peers, device, transport, kProbeWords * 4);
  links.Connect(routes);
  Prober prober(peers, device, links, {host->get(), DType::kI32, kProbeWords, 1},
                {data->get(), DType::kI32, kProbeWords, 1});

  std::vector<LinkReport> reports;
  for (const Route& route : routes) {
    const bool takes_part = route.from == peers.rank() || route.to == peers.rank();
    const LinkReport mine = takes_part ? prober.Measure(route) : LinkReport();
    const std::vector<std::string> all =
        peers.Gather(PackValues(std::span(&mine, 1)), "while probing the links");
    reports.push_back(UnpackValues<LinkReport>(all[route.from])[0]);
    reports.back().wrong_words = UnpackValues<LinkReport>(all[route.to])[0].wrong_words;
  }
  return reports;
}

}  // namespace eagerpipe
