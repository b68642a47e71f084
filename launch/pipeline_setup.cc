#include "launch/pipeline_setup.h"

#include "kernels/device/status.h"
#include "launch/resolve.h"

namespace eagerpipe {

absl::StatusOr<Transport> ChooseTransport(const Settings& settings, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers) {
  if (LinkName(settings, spec.device) == "mpi") return StagedTransport();
  return NcclTransport(peers.rank(),
                       {.shares_gpu = std::ssize(RoomsOf(cluster.ranks)) < peers.size(),
                        .buffered_bytes = spec.link_buffers_messages ? spec.message_bytes() : 0});
}

absl::StatusOr<Layout> ChooseLayout(const Settings& settings, RunSpec& spec, const Cluster& cluster,
                                    Peers& peers) {
  const DeviceModel& device = ClosestModel(cluster.ranks[0].device);
  const std::vector<MemoryRoom> rooms = WithMemoryLimit(settings, peers.size(), RoomsOf(cluster.ranks));
  absl::StatusOr<Layout> layout = MakeLayout(spec, device, rooms);
  EP_RETURN_IF_ERROR(peers.Agree(layout.ok() ? CheckFits(spec, *layout, device, rooms) : layout.status()));
  return layout;
}

}  // namespace eagerpipe
