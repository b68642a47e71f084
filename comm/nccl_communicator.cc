#include "comm/nccl_communicator.h"

#include <span>

#include "absl/strings/str_format.h"

namespace eagerpipe {

absl::Status ToStatus(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s. %s (NCCL_DEBUG=WARN says more)", call,
                                             ncclGetErrorString(result), ncclGetLastError(nullptr)));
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
