#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "kernels/device/device.h"
#include "runtime/engine/execution_plan.h"
#include "runtime/engine/run_spec.h"

namespace eagerpipe {

// What is left free on a GPU after connecting, for cuBLASLt's kernels and CUDA graphs.
inline constexpr int64_t kGpuLibraryBytes = 768 << 20;

// For planning without a GPU: `kGpuLibraryBytes`, the CUDA context, and what NCCL takes over NVLink.
int64_t PredictBytesOutsideArena(const RunSpec& spec);

// Where one rank runs.
struct Placement {
  std::string host;
  DeviceInfo device;
  int64_t free_bytes = 0;              // on its GPU or host, before any rank allocates its arena
  bool has_rdma = false;               // its host has an InfiniBand or like adapter that NCCL may use
  int usable_cpus = 0, host_cpus = 0;  // that it is bound to, and that its host has
  int queue_limit = 0;  // CUDA_DEVICE_MAX_CONNECTIONS, if the user has set it lower than we would
  int run_cpus = 0;     // that the run's ranks on its host may use between them
};

struct Cluster {
  std::shared_ptr<Device> device;  // this rank's
  std::vector<Placement> ranks;
};

// A run's ranks on one host, where the launcher may also have started those of other runs.
struct HostShare {
  std::vector<int> local_ranks;  // the launcher's number on the host for each; 0 if it gave none
  int index = 0;                 // which of them is this rank
  int processes = 1;             // on the host, of all runs
};

// Streams that share a hardware queue wait for each other, so this sets CUDA_DEVICE_MAX_CONNECTIONS unless
// the user has. It must come before anything starts CUDA, as MPI_Init may.
void AskForHardwareQueues();

// The GPU with the launcher's number, which keeps runs apart, unless two of this run's ranks would then
// share one: then the GPU with the rank's index. Both wrap round the `gpus` that the rank sees.
int ChooseGpu(const HostShare& share, int gpus);

// Collective. Without a `kind`, the CPU is taken only where there is no NVIDIA GPU.
absl::StatusOr<Cluster> JoinCluster(Peers& peers, std::optional<DeviceKind> kind, bool share_gpu);

// Collective. Reads every rank's `free_bytes` again, once all have come this far.
void RereadFreeMemory(Cluster& cluster, Peers& peers);

// Refuses ranks on different kinds of device, and two ranks on one GPU unless `share_gpu`.
absl::Status CheckPlacements(const std::vector<Placement>& ranks, bool share_gpu);

// A warning, if a tensor-parallel group has ranks on two hosts.
std::optional<std::string> TensorGroupAcrossHosts(const std::vector<Placement>& ranks, const Grid& grid);

// A warning, if a GPU rank is bound to so few CPUs that NCCL's threads would starve.
std::optional<std::string> TooFewCpus(const std::vector<Placement>& ranks);

// A warning, if a GPU rank has fewer hardware queues than `streams`, and could have had more.
std::optional<std::string> TooFewQueues(const std::vector<Placement>& ranks, int streams);

// Whether NCCL takes every rank for a host of its own, with no RDMA between them.
bool NcclUsesOnlySockets(const std::vector<Placement>& ranks);

// One memory budget for each GPU, or for each host of a CPU run.
std::vector<MemoryBudget> BudgetsOf(const std::vector<Placement>& ranks);

// The same with pipeline-parallel ranks in place of global ones, since a layout describes one pipeline.
std::vector<MemoryBudget> BudgetsForLayout(const std::vector<Placement>& ranks, const RunSpec& spec);

}  // namespace eagerpipe
