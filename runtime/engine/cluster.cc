#include "runtime/engine/cluster.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "comm/launcher.h"
#include "kernels/device/cpu_device.h"
#include "kernels/device/gpu.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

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

int HostCpus() { return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)); }

// Those that the launcher has bound this rank to.
int UsableCpus() {
  cpu_set_t bound;
  return sched_getaffinity(0, sizeof(bound), &bound) == 0 ? CPU_COUNT(&bound) : HostCpus();
}

// Collective.
int CpusOfHostsRanks(const std::vector<std::string>& hosts, Peers& peers, const std::string& when) {
  cpu_set_t bound{}, all{};
  sched_getaffinity(0, sizeof(bound), &bound);
  for (size_t rank = 0; const std::string& bytes : peers.Gather(PackValues<cpu_set_t>({&bound, 1}), when)) {
    bound = UnpackValues<cpu_set_t>(bytes)[0];
    if (hosts[rank++] == hosts[peers.rank()]) CPU_OR(&all, &all, &bound);
  }
  return CPU_COUNT(&all);
}

int CpuThreads(int ranks_on_host) { return std::max(1, std::min(UsableCpus(), HostCpus() / ranks_on_host)); }

constexpr const char* kQueuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS";
constexpr int kDefaultQueues = 8, kMostQueues = 32;

// MPS has a limit for all its clients together: on an H100, four clients opened 16 queues each, and not 32.
int QueuesToAskFor() {
  constexpr int kQueuesUnderMps = 64;
  if (std::getenv("CUDA_MPS_PIPE_DIRECTORY") == nullptr && !PathExists("/tmp/nvidia-mps")) return kMostQueues;
  const int clients = std::max(1, ReadLauncher().value_or(Launcher()).local_size);
  return std::clamp(kQueuesUnderMps / clients, kDefaultQueues, kMostQueues);
}

// 0 unless the user has asked for fewer than we would.
int UsersQueueLimit() {
  int queues = 0;
  return absl::SimpleAtoi(std::getenv(kQueuesVariable), &queues) && queues < QueuesToAskFor() ? queues : 0;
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

void AskForHardwareQueues() {
  setenv(kQueuesVariable, absl::StrCat(QueuesToAskFor()).c_str(), /*replace=*/0);
}

int ChooseGpu(const HostShare& share, int gpus) {
  std::set<int> taken;
  for (const int local_rank : share.local_ranks) taken.insert(local_rank % gpus);
  return (taken.size() == share.local_ranks.size() ? share.local_ranks[share.index] : share.index) % gpus;
}

absl::StatusOr<Cluster> JoinCluster(Peers& peers, std::optional<DeviceKind> kind, bool share_gpu) {
  const std::string when = "while opening its device";
  const std::vector<std::string> hosts = peers.Gather(HostName(), when);
  const HostShare share = ShareHost(hosts, peers, when);
  AskForHardwareQueues();
  auto device = OpenDevice(kind, share);
  EP_RETURN_IF_ERROR(peers.Agree(device.status(), when));

  Cluster cluster{.device = *std::move(device)};
  const DeviceInfo& info = cluster.device->info();
  const std::string mine =
      absl::StrCat(info.name, "\n", info.uuid, "\n", HasRdma() ? "rdma" : "", "\n", UsableCpus(), "\n",
                   HostCpus(), "\n", UsersQueueLimit(), "\n", CpusOfHostsRanks(hosts, peers, when));
  for (const std::string& text : peers.Gather(mine, when)) {
    const std::vector<std::string> fields = absl::StrSplit(text, '\n');
    cluster.ranks.push_back(
        {.host = hosts[cluster.ranks.size()],
         .device = {fields[1].empty() ? DeviceKind::kCpu : DeviceKind::kCuda, fields[0], fields[1]},
         .has_rdma = !fields[2].empty(),
         .usable_cpus = std::stoi(fields[3]),
         .host_cpus = std::stoi(fields[4]),
         .queue_limit = std::stoi(fields[5]),
         .run_cpus = std::stoi(fields[6])});
  }
  RereadFreeMemory(cluster, peers);
  EP_RETURN_IF_ERROR(CheckPlacements(cluster.ranks, share_gpu));
  peers.SetSpinning(info.kind == DeviceKind::kCuda);
  return cluster;
}

void RereadFreeMemory(Cluster& cluster, Peers& peers) {
  const std::string when = "while reading its free memory";
  peers.Gather("", when);  // ranks may share a GPU
  const std::vector<std::string> bytes = peers.Gather(absl::StrCat(cluster.device->FreeBytes()), when);
  for (int rank = 0; rank < peers.size(); ++rank) cluster.ranks[rank].free_bytes = std::stoll(bytes[rank]);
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
  for (const MemoryBudget& budget : BudgetsOf(ranks)) {
    if (budget.ranks.size() == 1) continue;
    return Invalid("ranks %d and %d are both on %s; start one rank per GPU, or pass --share-gpu",
                   budget.ranks[0], budget.ranks[1], budget.name);
  }
  return absl::OkStatus();
}

std::optional<std::string> TensorGroupAcrossHosts(const std::vector<Placement>& ranks, const Grid& grid) {
  for (int rank = 0; rank < grid.size(); ++rank) {
    const int first = grid.TpGroupOf(rank).first;
    if (ranks[rank].host == ranks[first].host) continue;
    return absl::StrFormat(
        "ranks %d on %s and %d on %s are in one tensor-parallel group, so every layer waits for the network; "
        "give "
        "each host a multiple of --tensor-parallel-size %d ranks",
        first, ranks[first].host, rank, ranks[rank].host, grid.tp_size);
  }
  return std::nullopt;
}

std::optional<std::string> TooFewCpus(const std::vector<Placement>& ranks) {
  constexpr int kEnough = 3;  // the thread that launches work, NCCL's proxy thread, and a checkpoint's writer
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const Placement& place = ranks[rank];
    if (place.device.kind == DeviceKind::kCpu || place.usable_cpus >= std::min(kEnough, place.host_cpus))
      continue;
    return absl::StrFormat(
        "rank %d is bound to %d of the %d CPUs of %s, so transfers will stall while it saves or reads data; "
        "give each rank 4 or more, with mpirun --bind-to none or srun --cpus-per-task",
        rank, place.usable_cpus, place.host_cpus, place.host);
  }
  return std::nullopt;
}

std::optional<std::string> TooFewQueues(const std::vector<Placement>& ranks, int streams) {
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const int queues = ranks[rank].queue_limit;
    if (queues == 0 || queues >= streams) continue;
    return absl::StrFormat(
        "%s is %d on rank %d, but the run has up to %d streams on a GPU, so transfers will wait for compute; "
        "unset it",
        kQueuesVariable, queues, rank, streams);
  }
  return std::nullopt;
}

bool NcclUsesOnlySockets(const std::vector<Placement>& ranks) {
  if (ranks.size() == 1 || std::ranges::any_of(ranks, &Placement::has_rdma)) return false;
  // Ranks that share GPUs all pose as separate hosts.
  if (BudgetsOf(ranks).size() < ranks.size()) return true;
  std::set<std::string> hosts;
  for (const Placement& placement : ranks) hosts.insert(placement.host);
  return hosts.size() == ranks.size();
}

std::vector<MemoryBudget> BudgetsOf(const std::vector<Placement>& ranks) {
  std::vector<MemoryBudget> budgets;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Placement& placement = ranks[rank];
    const bool is_gpu = placement.device.kind == DeviceKind::kCuda;
    const std::string name = is_gpu ? placement.device.uuid : "host " + placement.host;
    auto budget = std::ranges::find(budgets, name, &MemoryBudget::name);
    if (budget == budgets.end())
      budget = budgets.insert(budget, {.name = name, .bytes = placement.free_bytes});
    budget->ranks.push_back(rank);
    if (is_gpu) budget->bytes = std::max<int64_t>(0, budget->bytes - kGpuLibraryBytes);
  }
  return budgets;
}

int64_t PredictBytesOutsideArena(const RunSpec& spec) {
  if (spec.device != DeviceKind::kCuda) return 0;
  constexpr int64_t kContext = 512 << 20, kLink = 120 << 20, kGroup = 1 << 30;
  const int links = 2 * std::min(spec.pp_size - 1, 2);  // both ways, to each neighbour
  const int groups = (spec.dp_size > 1 ? 1 : 0) + (spec.tp_size > 1 ? 1 : 0);
  return kContext + kGpuLibraryBytes + links * kLink + groups * kGroup;
}

std::vector<MemoryBudget> BudgetsForLayout(const std::vector<Placement>& ranks, const RunSpec& spec) {
  std::vector<MemoryBudget> budgets = BudgetsOf(ranks);
  for (MemoryBudget& budget : budgets) {
    for (int& rank : budget.ranks) rank = spec.grid().PlaceOf(rank).pp_rank;
  }
  return budgets;
}

}  // namespace eagerpipe
