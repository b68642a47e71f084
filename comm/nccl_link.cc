#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <span>
#include <string>

#include "comm/handshake_link.h"
#include "comm/nccl_communicator.h"
#include "kernels/device/cuda_stream.h"

namespace eagerpipe {
namespace {

// A communicator is one in-order queue whatever streams it is given, so each direction has its own.
class NcclLink final : public HandshakeLink {
 public:
  static constexpr int kSender = 0, kReceiver = 1;  // ranks in the communicator

  NcclLink(const LinkEnd& end, int64_t buffered_bytes, NcclCommunicator communicator)
      : HandshakeLink(end, buffered_bytes, /*patience=*/Seconds(2)), communicator_(std::move(communicator)) {}

  bool Flush() override {
    communicator_.CheckHealth();
    return HandshakeLink::Flush();
  }

 private:
  void Launch(Stream& stream, Tensor data) override {
    if (sends()) {
      EP_OR_DIE(
          ncclSend(data.data, data.bytes(), ncclUint8, kReceiver, communicator_.get(), NativeStream(stream)));
    } else {
      EP_OR_DIE(
          ncclRecv(data.data, data.bytes(), ncclUint8, kSender, communicator_.get(), NativeStream(stream)));
    }
  }

  NcclCommunicator communicator_;
};

// Each channel buffers eight chunks at each end of a network link.
constexpr int64_t kChunksPerChannel = 8, kLargestChunk = 512 << 10;

int BufferedChannels(int64_t bytes) {
  constexpr uint64_t kFewest = 8;  // measured: 4 and 16 blocks were both slower
  return static_cast<int>(
      std::max(kFewest, std::bit_ceil<uint64_t>(CeilDiv(bytes, kChunksPerChannel * kLargestChunk))));
}

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const LinkEnd& end, const NcclOptions& options) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  // Each block takes a multiprocessor from compute, and over NVLink about 12 MiB of buffers. On a shared GPU
  // one keeps up with the socket.
  constexpr int kMostBlocks = 8;
  config.minCTAs = 1;
  config.maxCTAs = options.shares_gpu ? 1 : kMostBlocks;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
  if (options.buffered_bytes > 0) {
    config.minCTAs = config.maxCTAs = config.nChannelsPerNetPeer = BufferedChannels(options.buffered_bytes);
  }
#endif
  const int sender = end.sends ? end.peers.rank() : end.peer,
            receiver = end.sends ? end.peer : end.peers.rank();
  EP_ASSIGN_OR_RETURN(NcclCommunicator communicator,
                      NcclCommunicator::Connect(end.peers, {sender, receiver - sender, 2}, config));
  return std::make_unique<NcclLink>(end, options.buffered_bytes, std::move(communicator));
}

}  // namespace

absl::StatusOr<Transport> NcclTransport(int rank, const NcclOptions& options) {
  // NCCL accepts two ranks on one GPU only if it takes them for two hosts; they then talk through sockets.
  if (options.shares_gpu)
    setenv("NCCL_HOSTID", absl::StrCat("eagerpipe-", rank, "-", getpid()).c_str(), /*replace=*/1);
  if (options.buffered_bytes > 0) {
    const uint64_t chunk =
        CeilDiv(options.buffered_bytes, BufferedChannels(options.buffered_bytes) * kChunksPerChannel);
    setenv("NCCL_P2P_NET_CHUNKSIZE",
           absl::StrCat(std::bit_ceil(std::max<uint64_t>(chunk, 128 << 10))).c_str(), /*replace=*/0);
  }
  return Transport{
      .connect = [options](const LinkEnd& end) { return ConnectNccl(end, options); },
      .connect_collectives =
          [options](const CollectiveEnd& end) { return ConnectNcclCollectives(end, options.shares_gpu); }};
}

}  // namespace eagerpipe
