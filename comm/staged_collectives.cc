#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <vector>

#include "comm/collectives.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

int64_t ElementsSentToEach(CollectiveKind kind, const SharedTensor& tensor) {
  switch (kind) {
    case CollectiveKind::kAllGather:
    case CollectiveKind::kReduceScatter:
      return tensor.part.size();
    case CollectiveKind::kAllReduce:
      return tensor.whole.size();
  }
  std::abort();
}

// Every member sends straight to every other, a chunk at a time: device to host, over the wire, and back.
class StagedCollectives final : public Collectives {
 public:
  static int64_t ChunkBytes(int members) { return RoundUp(std::max((4 << 20) / members, 64 << 10), 256); }

  StagedCollectives(const CollectiveEnd& end, Memory buffers)
      : group_(CreateSubgroup(end.peers.group(), end.members)),
        chunk_bytes_(ChunkBytes(end.members.count)),
        buffers_(std::move(buffers)),
        copied_out_(end.device.CreateEvent()),
        sums_(chunk_bytes_ / 2) {}

  bool TryEnqueue(Stream& stream, CollectiveKind kind, std::span<const SharedTensor> tensors) override {
    // MPI moves a large message only while both ends poll, and a caller sleeps between its calls. So this
    // keeps polling for a moment, as long as the other members have been heard from lately.
    constexpr Seconds kLongestCall(2e-3), kLately(10e-3);
    const auto start = Clock::now();
    while (!TryAllChunks(stream, kind, tensors)) {
      if (const auto now = Clock::now(); now - start > kLongestCall || now - last_arrival_ > kLately)
        return false;
      std::this_thread::yield();
    }
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool TryAllChunks(Stream& stream, CollectiveKind kind, std::span<const SharedTensor> tensors) {
    for (; next_tensor_ < tensors.size(); ++next_tensor_, next_element_ = 0) {
      const SharedTensor& tensor = tensors[next_tensor_];
      const int64_t elements = ElementsSentToEach(kind, tensor);
      while (next_element_ < elements) {
        const int64_t count = std::min(elements - next_element_, chunk_bytes_ / SizeOf(tensor.whole.dtype));
        if (!TryChunk(stream, {kind, tensor, next_element_, count})) return false;
        next_element_ += count;
      }
    }
    next_tensor_ = 0;
    return true;
  }

  enum class Phase : uint8_t { kIdle, kCopyingOut, kOnTheWire };

  struct Chunk {
    CollectiveKind kind;
    const SharedTensor& tensor;
    int64_t first, count;

    Tensor Of(Tensor from) const { return from.Flat().Rows(first, count); }
  };

  int size() const { return group_->size(); }
  Tensor PartOf(const Chunk& chunk, int member) const {
    return chunk.Of(chunk.tensor.whole.Flat().Part({member, size()}));
  }
  Tensor Buffer(const Chunk& chunk, int index) const {
    return {buffers_.get() + index * chunk_bytes_, chunk.tensor.whole.dtype, chunk.count, 1};
  }
  // Only a reduce-scatter sends each member something else.
  Tensor Outgoing(const Chunk& chunk, int member) const {
    return Buffer(chunk, chunk.kind == CollectiveKind::kReduceScatter ? member : 0);
  }
  Tensor Incoming(const Chunk& chunk, int member) const { return Buffer(chunk, size() + member); }
  Tensor Contribution(const Chunk& chunk, int member) const {
    return member == group_->rank() ? Outgoing(chunk, member) : Incoming(chunk, member);
  }

  // The copies out follow the last chunk's copies back on the stream, so all buffers are free once they end.
  bool TryChunk(Stream& stream, const Chunk& chunk) {
    if (phase_ == Phase::kIdle) {
      CopyOut(stream, chunk);
      stream.Record(*copied_out_);
      phase_ = Phase::kCopyingOut;
    }
    if (phase_ == Phase::kCopyingOut) {
      if (!copied_out_->Done()) return false;
      Exchange(chunk);
      phase_ = Phase::kOnTheWire;
    }
    std::erase_if(requests_, [](const auto& request) { return request->Done(); });
    if (!requests_.empty()) return false;
    last_arrival_ = Clock::now();
    CopyBack(stream, chunk);
    phase_ = Phase::kIdle;
    return true;
  }

  void CopyOut(Stream& stream, const Chunk& chunk) const {
    switch (chunk.kind) {
      case CollectiveKind::kAllGather:
        return stream.Copy(Outgoing(chunk, 0), chunk.Of(chunk.tensor.part));
      case CollectiveKind::kReduceScatter:
        for (int member = 0; member < size(); ++member)
          stream.Copy(Outgoing(chunk, member), PartOf(chunk, member));
        return;
      case CollectiveKind::kAllReduce:
        return stream.Copy(Outgoing(chunk, 0), chunk.Of(chunk.tensor.whole));
    }
  }

  void Exchange(const Chunk& chunk) {
    const auto bytes_of = [](Tensor tensor) { return std::span(tensor.data, tensor.bytes()); };
    for (int member = 0; member < size(); ++member) {
      if (member == group_->rank()) continue;
      requests_.push_back(group_->Receive(member, kTagTensors, bytes_of(Incoming(chunk, member))));
      requests_.push_back(group_->Send(member, kTagTensors, bytes_of(Outgoing(chunk, member))));
    }
  }

  void CopyBack(Stream& stream, const Chunk& chunk) {
    switch (chunk.kind) {
      case CollectiveKind::kAllGather:
        for (int member = 0; member < size(); ++member)
          stream.Copy(PartOf(chunk, member), Contribution(chunk, member));
        return;
      case CollectiveKind::kReduceScatter:
        return stream.Copy(chunk.Of(chunk.tensor.part), Reduce(chunk));
      case CollectiveKind::kAllReduce:
        return stream.Copy(chunk.Of(chunk.tensor.whole), Reduce(chunk));
    }
  }

  // Adds up all members' contributions, into this member's unused incoming buffer.
  Tensor Reduce(const Chunk& chunk) {
    const Tensor total = Incoming(chunk, group_->rank());
    WithFloatType<BFloat16>(total.dtype, [&]<typename T>() {
      const std::span<float> sums = std::span(sums_).first(chunk.count);
      std::ranges::fill(sums, 0);
      for (int member = 0; member < size(); ++member) {
        const T* values = Contribution(chunk, member).As<T>();
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += float(values[i]);
      }
      std::ranges::transform(sums, total.As<T>(), [](float sum) { return T(sum); });
    });
    return total;
  }

  std::unique_ptr<Group> group_;
  int64_t chunk_bytes_;
  Memory buffers_;  // a chunk to each member, then one from each
  std::unique_ptr<Event> copied_out_;
  std::vector<float> sums_;
  std::vector<std::unique_ptr<Request>> requests_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point last_arrival_;
  size_t next_tensor_ = 0;
  int64_t next_element_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> ConnectStagedCollectives(const CollectiveEnd& end) {
  const int members = end.members.count;
  EP_ASSIGN_OR_RETURN(
      Memory buffers,
      end.device.Allocate(2 * members * StagedCollectives::ChunkBytes(members), MemoryKind::kPinnedHost));
  return std::make_unique<StagedCollectives>(end, std::move(buffers));
}

}  // namespace eagerpipe
