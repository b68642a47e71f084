#include "comm/peers.h"

#include <algorithm>
#include <cstdint>
#include <thread>
#include <utility>

#include "runtime/base/status.h"

namespace eagerpipe {

Peers::Peers(Group& group, Seconds timeout)
    : group_(group), timeout_(timeout), watchdog_(group.rank(), StartUpTimeout()) {}

void Peers::PollUntil(const std::function<bool()>& done) const {
  const Seconds spin_for(spin_ ? 2 : 20e-6), longest_sleep(500e-6);
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited < spin_for) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 4, longest_sleep));
    }
  }
}

void Peers::Await(std::string activity, const std::function<bool()>& done) {
  watchdog_.Report(std::move(activity));
  PollUntil(done);
}

void Peers::SendString(int peer, const std::string& bytes) {
  const uint64_t length = bytes.size();
  const auto header = group_.Send(peer, kTagCollective, std::as_bytes(std::span(&length, 1)));
  const auto body = group_.Send(peer, kTagCollective, std::as_bytes(std::span(bytes)));
  PollUntil([&] { return header->Done() && body->Done(); });
}

std::string Peers::ReceiveString(int peer) {
  uint64_t length = 0;
  auto request = group_.Receive(peer, kTagCollective, std::as_writable_bytes(std::span(&length, 1)));
  PollUntil([&] { return request->Done(); });
  std::string bytes(length, '\0');
  request = group_.Receive(peer, kTagCollective, std::as_writable_bytes(std::span(bytes)));
  PollUntil([&] { return request->Done(); });
  return bytes;
}

std::string Peers::AllReduce(std::string mine, const Members& members,
                             const std::function<void(std::string&, const std::string&)>& fold,
                             const std::string& when) {
  const int me = members.IndexOf(rank());
  const auto turn_to = [&](int member) {
    watchdog_.Report(absl::StrFormat("%s, waiting for rank %d", when, members.RankAt(member)));
    return members.RankAt(member);
  };
  int distance = 1;
  for (; distance < members.count && (me & distance) == 0; distance *= 2) {
    if (me + distance < members.count) fold(mine, ReceiveString(turn_to(me + distance)));
  }
  if (me != 0) {
    const int parent = turn_to(me - distance);
    SendString(parent, mine);
    mine = ReceiveString(parent);
  }
  while ((distance /= 2) > 0) {
    if (me + distance < members.count) SendString(turn_to(me + distance), mine);
  }
  watchdog_.Report(when);
  return mine;
}

std::vector<std::string> Peers::Gather(const std::string& mine, const std::string& when) {
  const std::string all = AllReduce(
      absl::StrCat(mine.size(), ":", mine), Everyone(),
      [](std::string& left, const std::string& right) { left += right; }, when);
  std::vector<std::string> texts;
  for (size_t at = 0; at < all.size(); at += texts.back().size()) {
    const size_t length = std::strtoull(&all[at], nullptr, 10);
    at = all.find(':', at) + 1;
    texts.push_back(all.substr(at, length));
  }
  return texts;
}

void Peers::Sum(std::span<double> values, const Members& members, const std::string& when) {
  const auto add = [](std::string& left, const std::string& right) {
    std::vector<double> sums = UnpackValues<double>(left);
    std::ranges::transform(sums, UnpackValues<double>(right), sums.begin(), std::plus());
    left = PackValues<double>(sums);
  };
  std::ranges::copy(UnpackValues<double>(AllReduce(PackValues<double>(values), members, add, when)),
                    values.begin());
}

absl::Status Peers::Agree(const absl::Status& mine, const std::string& when) {
  // An error travels as its code, in one byte, and its message.
  const std::string code(1, static_cast<char>(mine.code()));
  const std::vector<std::string> errors = Gather(mine.ok() ? "" : absl::StrCat(code, mine.message()), when);
  const auto first = std::ranges::find_if(errors, [](const std::string& error) { return !error.empty(); });
  if (first == errors.end()) return absl::OkStatus();
  absl::Status status(static_cast<absl::StatusCode>(first->front()), first->substr(1));
  if (std::ranges::count(errors, *first) == size()) return status;
  return WithContext(absl::StrCat("rank ", first - errors.begin()), status);
}

}  // namespace eagerpipe
