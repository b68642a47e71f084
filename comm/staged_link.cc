#include <algorithm>
#include <array>
#include <chrono>
#include <span>
#include <utility>

#include "comm/link.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// A message travels in chunks through a ring of buffers, so its copies overlap its time on the wire. Chunks
// are counted from the link's start: chunk n uses buffer n mod kRing.
//
// Either each end has a ring in pinned memory, and the Group carries the bytes; or both use one ring on the
// receiver's device, and the Group carries only "filled" and "emptied". Hosts poll for those, because a
// stream that waits on a flag holds up every stream that shares its hardware queue.
class StagedLink : public Link {
 public:
  static constexpr int kRing = 8;

  static int64_t ChunkBytes(const LinkEnd& end) {
    return std::clamp<int64_t>(RoundUp(CeilDiv(end.usual_message_bytes, 4), 256), 64 << 10, 8 << 20);
  }

  StagedLink(const LinkEnd& end, Memory ring, bool shares_ring)
      : group_(end.peers.group()),
        shares_ring_(shares_ring),
        peers_(end.peers),
        peer_(end.peer),
        chunk_bytes_(ChunkBytes(end)),
        ring_(std::move(ring)),
        stream_(end.device.CreateStream(StreamPriority::kHigh)) {
    for (Chunk& chunk : chunks_) chunk.copied = end.device.CreateEvent();
  }

 protected:
  struct Chunk {
    std::span<std::byte> buffer;
    std::unique_ptr<Event> copied;  // between `buffer` and the device
    std::unique_ptr<Request> request, emptied;
    std::chrono::steady_clock::time_point ready_since;
  };

  std::span<std::byte> OnTheWire(const Chunk& chunk) const {
    return shares_ring_ ? std::span<std::byte>() : chunk.buffer;
  }

  // The receiver may free a shared ring only after the sender has closed it.
  void CloseRing(bool sends) {
    if (!shares_ring_) return;
    stream_->Synchronize();
    if (sends) ring_.reset();
    const auto closed = sends ? group_.Send(peer_, kTagConnect, {}) : group_.Receive(peer_, kTagConnect, {});
    peers_.PollUntil([&] { return closed->Done(); });
  }

  Chunk& ChunkAt(int64_t number) { return chunks_[number % kRing]; }

  // Sizes chunk `number` for the part of `message` from `offset`.
  Chunk& Claim(int64_t number, const Message& message, int64_t offset) {
    Chunk& chunk = ChunkAt(number);
    chunk.buffer = {ring_.get() + number % kRing * chunk_bytes_,
                    static_cast<size_t>(std::min(chunk_bytes_, message.data.bytes() - offset))};
    return chunk;
  }

  // Enqueues the copy of the message's next chunk, to or from the device. True if that was its last.
  bool CopyNext(Chunk& chunk, const Message& message, bool to_device) {
    if (copied_bytes_ == 0) {
      stream_->Wait(*message.after);
      stream_->Record(*message.started);
    }
    const Tensor staged{chunk.buffer.data(), DType::kU8, std::ssize(chunk.buffer), 1};
    const Tensor device = message.data.AsBytes().Rows(copied_bytes_, staged.rows);
    stream_->BeginRange(message.name);
    stream_->Copy(to_device ? device : staged, to_device ? staged : device);
    stream_->EndRange();
    stream_->Record(*chunk.copied);
    copied_bytes_ += staged.rows;
    if (copied_bytes_ < message.data.bytes()) return false;
    stream_->Record(*message.finished);
    copied_bytes_ = 0;
    return true;
  }

  Group& group_;
  bool shares_ring_;
  Peers& peers_;
  int peer_;
  int64_t copied_bytes_ = 0;  // of the current message

 private:
  int64_t chunk_bytes_;
  Memory ring_;
  std::array<Chunk, kRing> chunks_;
  std::unique_ptr<Stream> stream_;  // last, so that it finishes before the ring is freed
};

class StagedSender final : public StagedLink {
 public:
  StagedSender(const LinkEnd& end, Memory ring, bool shares_ring, Seconds delay)
      : StagedLink(end, std::move(ring), shares_ring), delay_(delay) {}
  ~StagedSender() override { CloseRing(/*sends=*/true); }

  bool TryEnqueue(const Message& message) override {
    Flush();
    while (copying_ - delivered_ < kRing) {
      if (CopyNext(Claim(copying_++, message, copied_bytes_), message, /*to_device=*/false)) return true;
    }
    return false;
  }

  bool Flush() override {
    const auto now = std::chrono::steady_clock::now();
    while (copied_ < copying_ && ChunkAt(copied_).copied->Done()) ChunkAt(copied_++).ready_since = now;
    for (; sending_ < copied_ && now - ChunkAt(sending_).ready_since >= delay_; ++sending_) {
      Chunk& chunk = ChunkAt(sending_);
      chunk.request = group_.Send(peer_, kTagData, OnTheWire(chunk));
      if (shares_ring_) chunk.emptied = group_.Receive(peer_, kTagGo, {});
    }
    while (delivered_ < sending_ && ChunkAt(delivered_).request->Done() &&
           (!shares_ring_ || ChunkAt(delivered_).emptied->Done()))
      ++delivered_;
    return delivered_ == copying_;
  }

 private:
  Seconds delay_;
  int64_t copying_ = 0, copied_ = 0, sending_ = 0, delivered_ = 0;  // chunks that have reached each state
};

class StagedReceiver final : public StagedLink {
 public:
  using StagedLink::StagedLink;
  ~StagedReceiver() override { CloseRing(/*sends=*/false); }

  bool TryEnqueue(const Message& message) override {
    Flush();
    while (posted_bytes_ < message.data.bytes() && posted_ - freed_ < kRing) {
      Chunk& chunk = Claim(posted_++, message, posted_bytes_);
      chunk.request = group_.Receive(peer_, kTagData, OnTheWire(chunk));
      posted_bytes_ += std::ssize(chunk.buffer);
    }
    while (arrived_ < posted_ && ChunkAt(arrived_).request->Done()) {
      if (!CopyNext(ChunkAt(arrived_++), message, /*to_device=*/true)) continue;
      posted_bytes_ = 0;
      return true;
    }
    return false;
  }

  bool Flush() override {
    for (; emptied_ < arrived_ && ChunkAt(emptied_).copied->Done(); ++emptied_) {
      if (shares_ring_) ChunkAt(emptied_).emptied = group_.Send(peer_, kTagGo, {});
    }
    while (freed_ < emptied_ && (!shares_ring_ || ChunkAt(freed_).emptied->Done())) ++freed_;
    return !shares_ring_ || freed_ == arrived_;
  }

 private:
  int64_t posted_ = 0, arrived_ = 0, emptied_ = 0, freed_ = 0;  // chunks that have reached each state
  int64_t posted_bytes_ = 0;                                    // of the current message
};

absl::StatusOr<Memory> AllocateRing(const LinkEnd& end, MemoryKind kind) {
  return end.device.Allocate(StagedLink::kRing * StagedLink::ChunkBytes(end), kind);
}

absl::StatusOr<std::unique_ptr<Link>> ConnectStaged(Seconds delay, const LinkEnd& end) {
  EP_ASSIGN_OR_RETURN(Memory ring, AllocateRing(end, MemoryKind::kPinnedHost));
  if (end.sends) return std::make_unique<StagedSender>(end, std::move(ring), false, delay);
  return std::make_unique<StagedReceiver>(end, std::move(ring), false);
}

absl::StatusOr<std::unique_ptr<Link>> ConnectSharedRing(const MemorySharing& sharing, const LinkEnd& end) {
  Group& group = end.peers.group();
  if (end.sends) {
    std::string handle(sharing.handle_bytes, '\0');
    const auto request = group.Receive(end.peer, kTagConnect, std::as_writable_bytes(std::span(handle)));
    end.peers.PollUntil([&] { return request->Done(); });
    EP_ASSIGN_OR_RETURN(Memory ring, sharing.open(handle));
    return std::make_unique<StagedSender>(end, std::move(ring), true, Seconds(0));
  }
  EP_ASSIGN_OR_RETURN(Memory ring, AllocateRing(end, MemoryKind::kDevice));
  EP_ASSIGN_OR_RETURN(const std::string handle, sharing.share(ring.get()));
  const auto request = group.Send(end.peer, kTagConnect, std::as_bytes(std::span(handle)));
  end.peers.PollUntil([&] { return request->Done(); });
  return std::make_unique<StagedReceiver>(end, std::move(ring), true);
}

}  // namespace

Transport StagedTransport(Seconds delay) { return {.connect = std::bind_front(ConnectStaged, delay)}; }

Transport SharedRingTransport(const MemorySharing& sharing) {
  return {.connect = std::bind_front(ConnectSharedRing, sharing)};
}

}  // namespace eagerpipe
