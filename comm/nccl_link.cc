#include <nccl.h>
#include <unistd.h>

#include <cstdlib>
#include <span>
#include <string>

#include "comm/handshake_link.h"
#include "kernels/device/cuda_stream.h"

namespace eagerpipe {
namespace {

using eagerpipe::ToStatus;

absl::Status ToStatus(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s. %s (NCCL_DEBUG=WARN says more)", call,
                                             ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

// A communicator is one in-order queue whatever streams it is given, so each direction has its own.
class NcclLink final : public HandshakeLink {
 public:
  static constexpr int kSender = 0, kReceiver = 1;  // ranks in the communicator

  NcclLink(const LinkEnd& end, ncclComm_t communicator) : HandshakeLink(end), communicator_(communicator) {}
  ~NcclLink() override { ncclCommDestroy(communicator_); }

  bool Flush() override {
    ncclResult_t state = ncclSuccess;
    EP_OR_DIE(ncclCommGetAsyncError(communicator_, &state));
    DieIfError(ToStatus(state, "an NCCL transfer"));
    return HandshakeLink::Flush();
  }

 private:
  void Launch(Stream& stream, Tensor data) override {
    if (sends()) {
      EP_OR_DIE(ncclSend(data.data, data.bytes(), ncclUint8, kReceiver, communicator_, NativeStream(stream)));
    } else {
      EP_OR_DIE(ncclRecv(data.data, data.bytes(), ncclUint8, kSender, communicator_, NativeStream(stream)));
    }
  }

  ncclComm_t communicator_;
};

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const LinkEnd& end, bool shares_gpu) {
  ncclUniqueId id;
  const auto id_bytes = std::as_writable_bytes(std::span(&id, 1));
  if (end.sends) EP_RETURN_IF_ERROR(ToStatus(ncclGetUniqueId(&id), "starting NCCL"));
  const auto request = end.sends ? end.peers.group().Send(end.peer, kTagConnect, id_bytes)
                                 : end.peers.group().Receive(end.peer, kTagConnect, id_bytes);
  end.peers.PollUntil([&] { return request->Done(); });

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  // One block keeps up with a loopback socket, and a slice of a GPU has few multiprocessors to spare.
  if (shares_gpu) config.minCTAs = config.maxCTAs = 1;
  ncclComm_t communicator = nullptr;
  const int my_rank = end.sends ? NcclLink::kSender : NcclLink::kReceiver;
  EP_RETURN_IF_ERROR(
      ToStatus(ncclCommInitRankConfig(&communicator, 2, id, my_rank, &config), "connecting NCCL"));
  return std::make_unique<NcclLink>(end, communicator);
}

}  // namespace

absl::StatusOr<Transport> NcclTransport(int rank, bool shares_gpu) {
  // NCCL accepts two ranks on one GPU only if it takes them for two hosts; they then talk through sockets.
  if (shares_gpu)
    setenv("NCCL_HOSTID", absl::StrCat("eagerpipe-", rank, "-", getpid()).c_str(), /*replace=*/1);
  return Transport{.connect = [shares_gpu](const LinkEnd& end) { return ConnectNccl(end, shares_gpu); },
                   .needs_global_order = true};
}

}  // namespace eagerpipe
