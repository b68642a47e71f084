#include "runtime/cluster.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <thread>

#include "absl/strings/str_split.h"
#include "comm/launcher.h"
#include "kernels/device/cpu_device.h"
#include "kernels/device/gpu.h"
#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool HasRdma() {
  const char* disabled = std::getenv("NCCL_IB_DISABLE");
  if (disabled != nullptr && disabled[0] == '1') return false;
  std::error_code absent;
  return std::filesystem::directory_iterator("/sys/class/infiniband", absent) !=
         std::filesystem::directory_iterator();
}

// An even share of the host's cores, within what the launcher has bound this rank to.
int CpuThreads(int ranks_on_host) {
  cpu_set_t bound;
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  const int usable = sched_getaffinity(0, sizeof(bound), &bound) == 0 ? CPU_COUNT(&bound) : cores;
  return std::max(1, std::min(usable, cores / ranks_on_host));
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(std::optional<DeviceKind> kind, const HostShare& share) {
  if (kind != DeviceKind::kCpu) {
    const absl::StatusOr<int> gpus = CountGpus();
    if (!gpus.ok()) {
      return WithContext("an NVIDIA GPU is present but unusable (--device cpu trains without it)",
                         gpus.status());
    }
    if (*gpus > 0) return OpenGpu(ChooseGpu(share, *gpus));
    if (kind) return Invalid("--device cuda: no NVIDIA GPU is visible here; --device cpu trains without one");
  }
  return std::make_unique<CpuDevice>(CpuThreads(share.processes));
}

// Collective.
HostShare ShareHost(const std::vector<std::string>& hosts, Peers& peers, const std::string& when) {
  const Launcher launcher = ReadLauncher().value_or(Launcher());
  const std::vector<std::string> places = peers.Gather(absl::StrCat(launcher.local_rank), when);
  HostShare share;
  for (int rank = 0; rank < peers.size(); ++rank) {
    if (rank == peers.rank()) share.index = static_cast<int>(share.local_ranks.size());
    if (hosts[rank] == hosts[peers.rank()]) share.local_ranks.push_back(std::stoi(places[rank]));
  }
  share.processes = std::max(launcher.local_size, static_cast<int>(share.local_ranks.size()));
  return share;
}

}  // namespace

int ChooseGpu(const HostShare& share, int gpus) {
  std::set<int> taken;
  for (const int local_rank : share.local_ranks) taken.insert(local_rank % gpus);
  return (taken.size() == share.local_ranks.size() ? share.local_ranks[share.index] : share.index) % gpus;
}

absl::StatusOr<Cluster> JoinCluster(Peers& peers, std::optional<DeviceKind> kind, bool share_gpu) {
  const std::string when = "while opening its device";
  const std::vector<std::string> hosts = peers.Gather(HostName(), when);
  auto device = OpenDevice(kind, ShareHost(hosts, peers, when));
  EP_RETURN_IF_ERROR(peers.Agree(device.status(), when));

  Cluster cluster{.device = *std::move(device)};
  const DeviceInfo& info = cluster.device->info();
  const std::string mine = absl::StrCat(info.name, "\n", info.uuid, "\n", cluster.device->FreeBytes(), "\n",
                                        HasRdma() ? "rdma" : "");
  for (const std::string& text : peers.Gather(mine, when)) {
    const std::vector<std::string> fields = absl::StrSplit(text, '\n');
    const DeviceKind its_kind = fields[1].empty() ? DeviceKind::kCpu : DeviceKind::kCuda;
    cluster.ranks.push_back({hosts[cluster.ranks.size()],
                             {its_kind, fields[0], fields[1]},
                             std::stoll(fields[2]),
                             !fields[3].empty()});
  }
  EP_RETURN_IF_ERROR(CheckPlacements(cluster.ranks, share_gpu));
  peers.SetSpinning(info.kind == DeviceKind::kCuda);
  return cluster;
}

absl::Status CheckPlacements(const std::vector<Placement>& ranks, bool share_gpu) {
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].device.kind == ranks[0].device.kind) continue;
    return Invalid(
        "rank 0 on %s would use %s, but rank %d on %s would use %s; give every rank a GPU, or pass --device "
        "cpu",
        ranks[0].host, ranks[0].device.name, rank, ranks[rank].host, ranks[rank].device.name);
  }
  if (ranks[0].device.kind == DeviceKind::kCpu || share_gpu) return absl::OkStatus();
  for (const MemoryRoom& room : RoomsOf(ranks)) {
    if (room.ranks.size() == 1) continue;
    return Invalid("ranks %d and %d are both on %s; start one rank per GPU, or pass --share-gpu",
                   room.ranks[0], room.ranks[1], room.name);
  }
  return absl::OkStatus();
}

std::optional<std::string> TensorGroupAcrossHosts(const std::vector<Placement>& ranks, const Grid& grid) {
  for (int rank = 0; rank < grid.size(); ++rank) {
    const int first = grid.TensorGroupOf(rank).first;
    if (ranks[rank].host == ranks[first].host) continue;
    return absl::StrFormat(
        "ranks %d on %s and %d on %s are in one tensor group, so every layer waits for the network; give "
        "each host a multiple of --tensor-parallel-size %d ranks",
        first, ranks[first].host, rank, ranks[rank].host, grid.tensor);
  }
  return std::nullopt;
}

bool NcclUsesOnlySockets(const std::vector<Placement>& ranks) {
  if (ranks.size() == 1 || std::ranges::any_of(ranks, &Placement::has_rdma)) return false;
  // Ranks that share GPUs all pose as separate hosts.
  if (RoomsOf(ranks).size() < ranks.size()) return true;
  std::set<std::string> hosts;
  for (const Placement& placement : ranks) hosts.insert(placement.host);
  return hosts.size() == ranks.size();
}

std::vector<MemoryRoom> RoomsOf(const std::vector<Placement>& ranks) {
  std::vector<MemoryRoom> rooms;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Placement& placement = ranks[rank];
    const bool is_gpu = placement.device.kind == DeviceKind::kCuda;
    const std::string name = is_gpu ? placement.device.uuid : "host " + placement.host;
    auto room = std::ranges::find(rooms, name, &MemoryRoom::name);
    if (room == rooms.end()) room = rooms.insert(room, {.name = name, .bytes = placement.free_bytes});
    room->ranks.push_back(rank);
    if (is_gpu) room->bytes = std::max<int64_t>(0, room->bytes - kGpuLibraryBytes);
  }
  return rooms;
}

int64_t GpuCollectiveBytes(const RunSpec& spec) {
  constexpr int64_t kForAGroup = 1 << 30;
  if (spec.device != DeviceKind::kCuda) return 0;
  return (spec.replicas > 1 ? kForAGroup : 0) + (spec.tensor_ranks > 1 ? kForAGroup : 0);
}

std::vector<MemoryRoom> RoomsForLayout(const std::vector<Placement>& ranks, const RunSpec& spec) {
  std::vector<MemoryRoom> rooms = RoomsOf(ranks);
  for (MemoryRoom& room : rooms) {
    room.bytes = std::max<int64_t>(0, room.bytes - std::ssize(room.ranks) * GpuCollectiveBytes(spec));
    for (int& rank : room.ranks) rank = spec.grid().PlaceOf(rank).pipeline;
  }
  return rooms;
}

}  // namespace eagerpipe
