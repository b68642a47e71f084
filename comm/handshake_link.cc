#include "comm/handshake_link.h"

namespace eagerpipe {

HandshakeLink::HandshakeLink(const LinkEnd& end, int64_t buffered_bytes)
    : group_(end.peers.group()),
      peer_(end.peer),
      sends_(end.sends),
      buffered_bytes_(buffered_bytes),
      stream_(end.device.CreateStream(StreamPriority::kHigh)) {}

bool HandshakeLink::TryEnqueue(const Message& message) {
  if (heard_ == nullptr) {
    if (!HandshakeLink::Flush() || !CanStart(message)) return false;
    heard_ = group_.Receive(peer_, sends_ ? kTagGo : kTagReady, {});
    if (sends_) Tell();
  }
  if (!heard_->Done()) return false;
  heard_ = nullptr;
  if (!sends_) {
    Tell();
    // The launch below may block on the sender, so the signal must have left. The sender already listens.
    while (!told_->Done()) {
    }
  }
  stream_->Wait(*message.after);
  stream_->Record(*message.started);
  Launch(*stream_, message.data);
  stream_->Record(*message.finished);
  return true;
}

bool HandshakeLink::CanStart(const Message& message) const {
  // The buffers are free once the last receive has emptied them.
  if (!sends_ && message.data.bytes() <= buffered_bytes_) return stream_->Idle();
  return message.after->Done();
}

bool HandshakeLink::Flush() { return told_ == nullptr || told_->Done(); }

void HandshakeLink::Tell() { told_ = group_.Send(peer_, sends_ ? kTagReady : kTagGo, {}); }

}  // namespace eagerpipe
