#pragma once

#include <memory>

#include "comm/link.h"

namespace eagerpipe {

// A link whose transfers are kernels that spin until the other end's kernel runs, as NCCL's do. A spinning
// kernel slows the matmuls beside it, so neither end launches before both can: the sender says
// "ready" once its data exists, and the receiver answers "go" once its buffer is free.
//
// Over a socket even a running transfer spins for milliseconds. But there a host thread moves the bytes, so
// if a whole message fits the library's buffers, its kernels need not wait for the wire. The send is then
// launched at once and ends at once; "ready" follows it; the receive waits in its stream, using nothing,
// until `after`; and "go" then says that the buffers are empty again.
class HandshakeLink : public Link {
 public:
  // `Probe` finds out whether the library really buffers `buffered_bytes`, by whether a lone send ends within
  // `patience`. Larger messages always use the rendezvous; a plan has at most one of them in flight.
  HandshakeLink(const LinkEnd& end, int64_t buffered_bytes, Seconds patience);

  bool TryEnqueue(const Message& message) final;
  bool Flush() override;
  void Probe(Tensor buffer) final;
  bool BlocksDevice() const final { return !buffers_; }

 protected:
  // Enqueues this end's half of a transfer.
  virtual void Launch(Stream& stream, Tensor data) = 0;

  bool sends() const { return sends_; }

 private:
  bool TryRendezvous(const Message& message);
  bool TryBuffered(const Message& message);
  void Enqueue(const Message& message);
  void Tell();
  std::unique_ptr<Request> Listen();

  Peers& peers_;
  int peer_;
  bool sends_;
  int64_t buffered_bytes_;
  Seconds patience_;
  bool buffers_ = false;
  std::unique_ptr<Stream> stream_;

  // The signals carry no data.
  std::unique_ptr<Request> told_, heard_, emptied_;
  const Event* tell_after_ =
      nullptr;  // of a buffered message: its start for the sender, its end for the receiver
};

}  // namespace eagerpipe
