#include "comm/nccl_communicator.h"

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <filesystem>
#include <span>

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

// Between GPUs with no peer access NCCL goes through host memory, which fails in two common ways that its own
// messages do not explain.
std::string LikelyCauses(ncclResult_t result) {
  if (result != ncclSystemError && result != ncclUnhandledCudaError) return "";
  std::string causes;
  constexpr uintmax_t kAmpleBytes = 512 << 20;
  std::error_code absent;
  if (const auto shared = std::filesystem::space("/dev/shm", absent);
      !absent && shared.available < kAmpleBytes) {
    absl::StrAppendFormat(
        &causes,
        "\n/dev/shm has only %d MiB free, and without peer access NCCL needs about 30 MiB a "
        "rank there; start a container with --shm-size=1g or --ipc=host",
        shared.available >> 20);
  }
  constexpr int kDriver580 = 13000;
  if (int driver = 0; cudaDriverGetVersion(&driver) == cudaSuccess && driver < kDriver580 &&
                      std::getenv("NCCL_CUMEM_HOST_ENABLE") == nullptr) {
    causes +=
        "\nWith a driver before 580, NCCL's host allocations can fail in containers and virtual machines; "
        "try NCCL_CUMEM_HOST_ENABLE=0";
  }
  return causes;
}

}  // namespace

absl::Status ToStatus(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s. %s (NCCL_DEBUG=WARN says more)%s", call,
                                             ncclGetErrorString(result), ncclGetLastError(nullptr),
                                             LikelyCauses(result)));
}

absl::StatusOr<NcclCommunicator> NcclCommunicator::Connect(Peers& peers, const Members& members,
                                                           ncclConfig_t config) {
  ncclUniqueId id;
  const auto id_bytes = std::as_writable_bytes(std::span(&id, 1));
  const auto finish = [&](const std::unique_ptr<Request>& request) {
    peers.PollUntil([&] { return request->Done(); });
  };
  const int me = members.IndexOf(peers.rank());
  if (me == 0) {
    EP_RETURN_IF_ERROR(ToStatus(ncclGetUniqueId(&id), "starting NCCL"));
    for (int other = 1; other < members.count; ++other)
      finish(peers.group().Send(members.RankAt(other), kTagConnect, id_bytes));
  } else {
    finish(peers.group().Receive(members.first, kTagConnect, id_bytes));
  }
  ncclComm_t handle = nullptr;
  EP_RETURN_IF_ERROR(
      ToStatus(ncclCommInitRankConfig(&handle, members.count, id, me, &config), "connecting NCCL"));
  return NcclCommunicator(handle);
}

void NcclCommunicator::CheckHealth() const {
  ncclResult_t state = ncclSuccess;
  EP_OR_DIE(ncclCommGetAsyncError(get(), &state));
  DieIfError(ToStatus(state, "an NCCL transfer"));
}

}  // namespace eagerpipe
