#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "kernels/device/device.h"

namespace eagerpipe {

enum class CollectiveKind : uint8_t { kAllGather, kReduceScatter, kAllReduce };

// As in "all-gather".
const char* NameOf(CollectiveKind kind);

// What one collective works on, in FP32 or BF16. `whole` is the members' parts end to end, and `part` is this
// rank's; it may lie at its own place in `whole`. An all-reduce sums `whole` in place.
struct SharedTensor {
  Tensor whole, part;
};

// Collectives on device memory among some ranks, which all make the same calls in the same order. Nothing
// blocks, and a failure ends the process.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Call it with the same arguments until it returns true: the whole collective is then on `stream`. The
  // caller orders `stream` after the stream of the previous collective.
  virtual bool TryEnqueue(Stream& stream, CollectiveKind kind, std::span<const SharedTensor> tensors) = 0;

  // Ends the process if the connection has failed.
  virtual void CheckHealth() {}

  // As `Link::BlocksDevice`.
  virtual bool BlocksDevice() const { return false; }
};

// `peers` and `device` outlive the collectives.
struct CollectiveEnd {
  Peers& peers;
  Device& device;
  Members members;
  bool beside_compute = false;  // they must leave most of the device to other work
};

// Through pinned host memory and the Group. Reductions run on the host, in FP32 and in the members' order.
absl::StatusOr<std::unique_ptr<Collectives>> ConnectStagedCollectives(const CollectiveEnd& end);

// Runs each kind on known data of about `bytes`, and checks the result. Returns the time of an all-gather for
// each byte of its output.
absl::StatusOr<Seconds> ProveCollectives(const CollectiveEnd& end, Collectives& collectives, int64_t bytes);

// As in "ranks 4 and 6" or "ranks 0, 1, ... 7".
std::string Describe(const Members& members);

}  // namespace eagerpipe
