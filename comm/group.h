#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace eagerpipe {

// Who a message is for: Peers' collectives, a link, or collectives of tensors.
enum Tag : uint8_t { kTagCollective, kTagConnect, kTagData, kTagReady, kTagGo, kTagTensors };

// An operation in flight. Its buffers stay untouched, and it stays alive, until it is done.
class Request {
 public:
  virtual ~Request() = default;

  // Never blocks. Calling it is what makes the operation advance.
  virtual bool Done() = 0;
};

// Ranks that exchange host memory. One thread per rank uses it, nothing blocks, and a failure ends the
// process. Messages with one sender, receiver and tag arrive in order.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // A send may not finish before its receive is posted. Both give the same size, under 2 GiB.
  virtual std::unique_ptr<Request> Send(int peer, int tag, std::span<const std::byte> data) = 0;
  virtual std::unique_ptr<Request> Receive(int peer, int tag, std::span<std::byte> data) = 0;
};

// Some of a group's ranks, in a row: `first`, `first + stride`, and so on.
struct Members {
  int first = 0, stride = 1, count = 1;

  int RankAt(int index) const { return first + index * stride; }
  int IndexOf(int rank) const { return (rank - first) / stride; }
};

// `members` of `group`, numbered from 0. It shares the group's tags, so only one of the two may have messages
// in flight on a tag.
std::unique_ptr<Group> CreateSubgroup(Group& group, const Members& members);

}  // namespace eagerpipe
