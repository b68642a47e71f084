#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/collectives.h"
#include "comm/peers.h"
#include "kernels/device/device.h"

namespace eagerpipe {

// What one end of a link needs to know of a transfer.
struct Message {
  Tensor data;
  const Event* after = nullptr;   // recorded; from then on `data` may be read (send) or overwritten (receive)
  Event* started = nullptr;       // the link records these two on its stream
  Event* finished = nullptr;      // from then on `data` may be overwritten (send) or read (receive)
  const char* name = "transfer";  // for Nsight
};

// One end of a one-way connection between two ranks, with a high-priority stream of its own. Messages match
// by order alone. Nothing blocks, and a failure ends the process.
class Link {
 public:
  virtual ~Link() = default;

  // Call it with the same message until it returns true: `finished` is then recorded.
  virtual bool TryEnqueue(const Message& message) = 0;

  // Advances earlier messages. True when they need nothing more from this thread.
  virtual bool Flush() = 0;

  // Called on both ends after the first message, with a buffer of the usual size that it may overwrite.
  virtual void Probe(Tensor /*buffer*/) {}

  // Whether a transfer occupies the device until the other end runs its half. All ranks must then issue all
  // their transfers in the plan's global order.
  virtual bool BlocksDevice() const { return false; }
};

struct LinkEnd {
  Peers& peers;
  Device& device;
  int peer;
  bool sends;
  int64_t usual_message_bytes;
};

// A way to connect ranks.
struct Transport {
  // Both ends call this together, and all ranks connect their links in one order.
  std::function<absl::StatusOr<std::unique_ptr<Link>>(const LinkEnd&)> connect;

  // All members call this together.
  std::function<absl::StatusOr<std::unique_ptr<Collectives>>(const CollectiveEnd&)> connect_collectives =
      ConnectStagedCollectives;
};

// Through pinned host memory and the Group: MPI, in a real run. `delay` holds back every message, to study
// schedules on a link slower than the one at hand.
Transport StagedTransport(Seconds delay = Seconds(0));

// How one process gets write access to another's device memory.
struct MemorySharing {
  size_t handle_bytes = 0;
  std::function<absl::StatusOr<std::string>(std::byte* memory)> share;
  std::function<absl::StatusOr<Memory>(const std::string& handle)> open;
};

// Through a ring in the receiver's device memory, which the sender writes. Only signals go through the Group.
Transport SharedRingTransport(const MemorySharing& sharing);

// CUDA IPC: the copies run on copy engines, and use no multiprocessor. It works within one host.
absl::StatusOr<MemorySharing> GpuMemorySharing();

struct NcclOptions {
  bool shares_gpu = false;     // two ranks of the run use one GPU
  int64_t buffered_bytes = 0;  // messages up to this size wait in NCCL's host buffers; see HandshakeLink
};

// The most that `buffered_bytes` can be.
inline constexpr int64_t kMaxNcclBufferedBytes = 64 << 20;

// Call it before any other use of NCCL in the process.
absl::StatusOr<Transport> NcclTransport(int rank, const NcclOptions& options);

}  // namespace eagerpipe
