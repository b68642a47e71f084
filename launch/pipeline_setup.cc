#include "launch/pipeline_setup.h"

#include <algorithm>

#include "kernels/device/status.h"
#include "launch/resolve.h"
#include "runtime/measure_costs.h"

namespace eagerpipe {

absl::StatusOr<Transport> ChooseTransport(const Settings& settings, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers) {
  const std::string name = LinkName(settings, spec.device);
  if (name == "mpi") return StagedTransport(Seconds(settings.link_delay_ms / 1e3));
  EP_ASSIGN_OR_RETURN(
      const Transport nccl,
      NcclTransport(peers.rank(), {.shares_gpu = std::ssize(RoomsOf(cluster.ranks)) < peers.size(),
                                   .buffered_bytes = spec.link_buffers_messages ? spec.message_bytes() : 0}));
  if (name == "nccl") return nccl;

  EP_ASSIGN_OR_RETURN(const MemorySharing sharing, GpuMemorySharing());
  const Transport copy = SharedRingTransport(sharing);
  const std::vector<Placement>& ranks = cluster.ranks;
  return Transport{
      .connect =
          [=](const LinkEnd& end) {
            return (ranks[end.peer].host == ranks[end.peers.rank()].host ? copy : nccl).connect(end);
          },
      .connect_collectives = nccl.connect_collectives};
}

absl::StatusOr<Layout> ChooseLayout(const Settings& settings, const RunSpec& spec, const Cluster& cluster,
                                    Peers& peers) {
  if (const auto warning = TensorGroupAcrossHosts(cluster.ranks, spec.grid()); warning && peers.rank() == 0)
    absl::FPrintF(stderr, "Warning: %s\n", *warning);
  const std::vector<MemoryRoom> devices = RoomsForLayout(cluster.ranks, spec),
                                rooms = WithMemoryLimit(settings, spec.ranks, devices);
  const int sharers = spec.device == DeviceKind::kCuda ? static_cast<int>(devices[0].ranks.size()) : 1;
  const auto lay_out = [&](const MachineCosts& costs) -> absl::StatusOr<Layout> {
    absl::StatusOr<Layout> layout = MakeLayout(spec, costs, rooms);
    EP_RETURN_IF_ERROR(peers.Agree(layout.ok() ? CheckFits(spec, *layout, rooms) : layout.status()));
    return layout;
  };
  const DeviceModel& device = ClosestModel(cluster.ranks[0].device);
  const auto on_first_host = std::ranges::count(cluster.ranks, cluster.ranks[0].host, &Placement::host);
  LinkSpeeds speeds = SpeedsOf(spec.grid(), device, static_cast<int>(on_first_host), LinkSpeeds().pipeline);
  speeds.pipeline = LinkSpeeds().pipeline;  // too slow a guess costs almost nothing
  // A run that cannot fit is refused before anything is allocated to time it.
  absl::StatusOr<Layout> predicted = lay_out(PredictCosts(spec, device, speeds, sharers));
  if (!predicted.ok() || !spec.measures_costs) return predicted;
  EP_ASSIGN_OR_RETURN(const Transport transport, ChooseTransport(settings, spec, cluster, peers));
  EP_ASSIGN_OR_RETURN(const MachineCosts measured,
                      MeasureCosts(spec, sharers, transport, peers, *cluster.device));
  return lay_out(measured);
}

}  // namespace eagerpipe
