#include "comm/handshake_link.h"

#include <glog/logging.h>

namespace eagerpipe {

HandshakeLink::HandshakeLink(const LinkEnd& end, int64_t buffered_bytes, Seconds patience)
    : peers_(end.peers),
      peer_(end.peer),
      sends_(end.sends),
      buffered_bytes_(buffered_bytes),
      patience_(patience),
      stream_(end.device.CreateStream(StreamPriority::kHigh)) {}

bool HandshakeLink::TryEnqueue(const Message& message) {
  if (!HandshakeLink::Flush()) return false;
  return buffers_ && message.data.bytes() <= buffered_bytes_ ? TryBuffered(message) : TryRendezvous(message);
}

bool HandshakeLink::TryRendezvous(const Message& message) {
  if (heard_ == nullptr) {
    if (!message.after->Done()) return false;
    heard_ = Listen();
    if (sends_) Tell();
  }
  if (!heard_->Done()) return false;
  if (!sends_) {
    Tell();
    // A first launch blocks on the sender, so the signal must have left. The sender already listens.
    peers_.PollUntil([this] { return told_->Done(); });
  }
  Enqueue(message);
  return true;
}

bool HandshakeLink::TryBuffered(const Message& message) {
  if (sends_) {
    emptied_ = Listen();
  } else {
    if (heard_ == nullptr) heard_ = Listen();
    if (!heard_->Done()) return false;
  }
  Enqueue(message);
  tell_after_ = sends_ ? message.started : message.finished;
  return true;
}

void HandshakeLink::Enqueue(const Message& message) {
  heard_ = nullptr;
  stream_->Wait(*message.after);
  stream_->Record(*message.started);
  stream_->BeginRange(message.name);
  Launch(*stream_, message.data);
  stream_->EndRange();
  stream_->Record(*message.finished);
}

bool HandshakeLink::Flush() {
  if (tell_after_ != nullptr) {
    if (!tell_after_->Done()) return false;
    tell_after_ = nullptr;
    Tell();
  }
  return (told_ == nullptr || told_->Done()) && (emptied_ == nullptr || emptied_->Done());
}

void HandshakeLink::Probe(Tensor buffer) {
  if (buffered_bytes_ != buffer.bytes()) return;
  const auto verdict = std::as_writable_bytes(std::span(&buffers_, 1));
  if (sends_) {
    Launch(*stream_, buffer);
    const auto deadline = std::chrono::steady_clock::now() + patience_;
    peers_.PollUntil(
        [&] { return (buffers_ = stream_->Idle()) || std::chrono::steady_clock::now() > deadline; });
    VLOG(1) << "the link to rank " << peer_ << (buffers_ ? " buffers" : " does not buffer")
            << " whole messages";
  }
  const auto request = sends_ ? peers_.group().Send(peer_, kTagConnect, verdict)
                              : peers_.group().Receive(peer_, kTagConnect, verdict);
  peers_.PollUntil([&] { return request->Done(); });
  if (!sends_) Launch(*stream_, buffer);
  peers_.PollUntil([this] { return stream_->Idle(); });
}

void HandshakeLink::Tell() { told_ = peers_.group().Send(peer_, sends_ ? kTagReady : kTagGo, {}); }

std::unique_ptr<Request> HandshakeLink::Listen() {
  return peers_.group().Receive(peer_, sends_ ? kTagGo : kTagReady, {});
}

}  // namespace eagerpipe
