#pragma once

#include <cstddef>
#include <memory>

#include "comm/link.h"

namespace eagerpipe {

// A link whose transfers are kernels that spin until the other end's kernel runs, as NCCL's do. A spinning
// kernel slows the matrix products beside it, so neither end launches before both can: the sender says
// "ready" once its data exists, and the receiver answers "go" once its buffer is free.
//
// Over a socket even a running transfer takes milliseconds. But the bytes are moved by a host thread that
// starts at the launch, so if a whole message fits the library's buffers, the send kernel ends at once, and
// the receive kernel can wait in its stream, using nothing, until `after`. Such a message gets its "go"
// early.
class HandshakeLink : public Link {
 public:
  HandshakeLink(const LinkEnd& end, int64_t buffered_bytes);

  bool TryEnqueue(const Message& message) final;
  bool Flush() override;

 protected:
  // Enqueues this end's half of a transfer.
  virtual void Launch(Stream& stream, Tensor data) = 0;

  bool sends() const { return sends_; }

 private:
  bool CanStart(const Message& message) const;
  void Tell();

  Group& group_;
  int peer_;
  bool sends_;
  int64_t buffered_bytes_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Request> told_, heard_;  // the two signals carry no data
};

}  // namespace eagerpipe
