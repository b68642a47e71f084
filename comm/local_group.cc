#include "comm/local_group.h"

#include <glog/logging.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

namespace eagerpipe {
namespace {

using Flag = std::shared_ptr<std::atomic<bool>>;

class LocalRequest final : public Request {
 public:
  explicit LocalRequest(Flag done) : done_(std::move(done)) {}
  bool Done() override { return *done_; }

 private:
  Flag done_;
};

// Where sends and receives wait for each other. Whichever comes second does the copy.
class Exchange {
 public:
  Flag Send(int from, int to, int tag, std::span<const std::byte> data) {
    const std::scoped_lock lock(mutex_);
    Channel& channel = channels_[{from, to, tag}];
    return Match(channel, channel.sends.emplace_back(data, std::make_shared<std::atomic<bool>>()).second);
  }

  Flag Receive(int from, int to, int tag, std::span<std::byte> data) {
    const std::scoped_lock lock(mutex_);
    Channel& channel = channels_[{from, to, tag}];
    return Match(channel, channel.receives.emplace_back(data, std::make_shared<std::atomic<bool>>()).second);
  }

 private:
  struct Channel {
    std::deque<std::pair<std::span<const std::byte>, Flag>> sends;
    std::deque<std::pair<std::span<std::byte>, Flag>> receives;
  };

  static Flag Match(Channel& channel, Flag posted) {
    if (channel.sends.empty() || channel.receives.empty()) return posted;
    const auto& [source, sent] = channel.sends.front();
    const auto& [destination, received] = channel.receives.front();
    CHECK_EQ(source.size(), destination.size());
    std::ranges::copy(source, destination.begin());
    *sent = true;
    *received = true;
    channel.sends.pop_front();
    channel.receives.pop_front();
    return posted;
  }

  std::mutex mutex_;
  std::map<std::tuple<int, int, int>, Channel> channels_;
};

class LocalGroup final : public Group {
 public:
  LocalGroup(std::shared_ptr<Exchange> exchange, int rank, int size)
      : exchange_(std::move(exchange)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Request> Send(int peer, int tag, std::span<const std::byte> data) override {
    return std::make_unique<LocalRequest>(exchange_->Send(rank_, peer, tag, data));
  }

  std::unique_ptr<Request> Receive(int peer, int tag, std::span<std::byte> data) override {
    return std::make_unique<LocalRequest>(exchange_->Receive(peer, rank_, tag, data));
  }

 private:
  std::shared_ptr<Exchange> exchange_;
  int rank_, size_;
};

}  // namespace

std::vector<std::unique_ptr<Group>> CreateLocalGroups(int size) {
  const auto exchange = std::make_shared<Exchange>();
  std::vector<std::unique_ptr<Group>> groups(size);
  for (int rank = 0; rank < size; ++rank) groups[rank] = std::make_unique<LocalGroup>(exchange, rank, size);
  return groups;
}

}  // namespace eagerpipe
