#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "comm/link.h"
#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

// A message travels in chunks through a ring of pinned buffers, so its copies overlap its time on the wire.
// Chunks are counted from the link's start: chunk n uses buffer n mod kRing.
class StagedLink : public Link {
 public:
  static constexpr int kRing = 8;

  static int64_t ChunkBytes(const LinkEnd& end) {
    return std::clamp<int64_t>(RoundUp(CeilDiv(end.usual_message_bytes, 4), 256), 64 << 10, 8 << 20);
  }

  StagedLink(const LinkEnd& end, Memory ring)
      : group_(end.peers.group()),
        peer_(end.peer),
        chunk_bytes_(ChunkBytes(end)),
        ring_(std::move(ring)),
        stream_(end.device.CreateStream(StreamPriority::kHigh)) {
    for (Chunk& chunk : chunks_) chunk.copied = end.device.CreateEvent();
  }

 protected:
  struct Chunk {
    std::span<std::byte> host;
    std::unique_ptr<Event> copied;  // between `host` and the device
    std::unique_ptr<Request> request;
  };

  Chunk& ChunkAt(int64_t number) { return chunks_[number % kRing]; }

  // Sizes chunk `number` for the part of `message` from `offset`.
  Chunk& Claim(int64_t number, const Message& message, int64_t offset) {
    Chunk& chunk = ChunkAt(number);
    chunk.host = {ring_.get() + number % kRing * chunk_bytes_,
                  static_cast<size_t>(std::min(chunk_bytes_, message.data.bytes() - offset))};
    return chunk;
  }

  // Enqueues the copy of the message's next chunk, to or from the device. True if that was its last.
  bool CopyNext(Chunk& chunk, const Message& message, bool to_device) {
    if (copied_bytes_ == 0) {
      stream_->Wait(*message.after);
      stream_->Record(*message.started);
    }
    const Tensor host{chunk.host.data(), DType::kU8, std::ssize(chunk.host), 1};
    const Tensor device = message.data.AsBytes().Rows(copied_bytes_, host.rows);
    stream_->Copy(to_device ? device : host, to_device ? host : device);
    stream_->Record(*chunk.copied);
    copied_bytes_ += host.rows;
    if (copied_bytes_ < message.data.bytes()) return false;
    stream_->Record(*message.finished);
    copied_bytes_ = 0;
    return true;
  }

  Group& group_;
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
  using StagedLink::StagedLink;

  bool TryEnqueue(const Message& message) override {
    Flush();
    while (copying_ - delivered_ < kRing) {
      if (CopyNext(Claim(copying_++, message, copied_bytes_), message, /*to_device=*/false)) return true;
    }
    return false;
  }

  bool Flush() override {
    for (; sending_ < copying_ && ChunkAt(sending_).copied->Done(); ++sending_) {
      ChunkAt(sending_).request = group_.Send(peer_, kTagData, ChunkAt(sending_).host);
    }
    while (delivered_ < sending_ && ChunkAt(delivered_).request->Done()) ++delivered_;
    return delivered_ == copying_;
  }

 private:
  int64_t copying_ = 0, sending_ = 0, delivered_ = 0;  // chunks that have reached each state
};

class StagedReceiver final : public StagedLink {
 public:
  using StagedLink::StagedLink;

  bool TryEnqueue(const Message& message) override {
    while (posted_bytes_ < message.data.bytes() && posted_ - arrived_ < kRing &&
           ChunkAt(posted_).copied->Done()) {
      Chunk& chunk = Claim(posted_++, message, posted_bytes_);
      chunk.request = group_.Receive(peer_, kTagData, chunk.host);
      posted_bytes_ += std::ssize(chunk.host);
    }
    while (arrived_ < posted_ && ChunkAt(arrived_).request->Done()) {
      if (!CopyNext(ChunkAt(arrived_++), message, /*to_device=*/true)) continue;
      posted_bytes_ = 0;
      return true;
    }
    return false;
  }

  bool Flush() override { return true; }

 private:
  int64_t posted_ = 0, arrived_ = 0;  // chunks that have reached each state
  int64_t posted_bytes_ = 0;          // of the current message
};

absl::StatusOr<std::unique_ptr<Link>> ConnectStaged(const LinkEnd& end) {
  EP_ASSIGN_OR_RETURN(Memory ring, end.device.Allocate(StagedLink::kRing * StagedLink::ChunkBytes(end),
                                                       MemoryKind::kPinnedHost));
  if (end.sends) return std::make_unique<StagedSender>(end, std::move(ring));
  return std::make_unique<StagedReceiver>(end, std::move(ring));
}

}  // namespace

Transport StagedTransport() { return {.connect = ConnectStaged}; }

}  // namespace eagerpipe
