#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "kernels/device/device.h"
#include "runtime/layout.h"

namespace eagerpipe {

// What a rank takes on a GPU outside its arena: the CUDA context; then cuBLASLt, cuDNN and the links.
inline constexpr int64_t kGpuDriverBytes = 512 << 20, kGpuLibraryBytes = 768 << 20;

// And what NCCL may take for the collectives of a grid.
int64_t GpuCollectiveBytes(const RunSpec& spec);

// Where one rank runs.
struct Placement {
  std::string host;
  DeviceInfo device;
  int64_t free_bytes = 0;  // on its GPU or host, before any rank allocates
  bool has_rdma = false;   // its host has an InfiniBand or like adapter that NCCL may use
};

struct Cluster {
  std::unique_ptr<Device> device;  // this rank's
  std::vector<Placement> ranks;
};

// A run's ranks on one host, where the launcher may also have started those of other runs.
struct HostShare {
  std::vector<int> local_ranks;  // the launcher's number on the host for each; 0 if it gave none
  int index = 0;                 // which of them is this rank
  int processes = 1;             // on the host, of all runs
};

// The GPU with the launcher's number, which keeps runs apart, unless two of this run's ranks would then
// share one: then the GPU with the rank's index. Both wrap round the `gpus` that the rank sees.
int ChooseGpu(const HostShare& share, int gpus);

// Collective. Without a `kind`, the CPU is taken only where there is no NVIDIA GPU.
absl::StatusOr<Cluster> JoinCluster(Peers& peers, std::optional<DeviceKind> kind, bool share_gpu);

// Refuses ranks on different kinds of device, and two ranks on one GPU unless `share_gpu`.
absl::Status CheckPlacements(const std::vector<Placement>& ranks, bool share_gpu);

// A warning, if a tensor group has ranks on two hosts.
std::optional<std::string> TensorGroupAcrossHosts(const std::vector<Placement>& ranks, const Grid& grid);

// Whether NCCL takes every rank for a host of its own, with no RDMA between them.
bool NcclUsesOnlySockets(const std::vector<Placement>& ranks);

// One room for each GPU, or for each host of a CPU run.
std::vector<MemoryRoom> RoomsOf(const std::vector<Placement>& ranks);

// The same for a layout, which is one pipeline's: by pipeline rank, and less what collectives take.
std::vector<MemoryRoom> RoomsForLayout(const std::vector<Placement>& ranks, const RunSpec& spec);

}  // namespace eagerpipe
