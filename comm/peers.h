#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "comm/group.h"
#include "comm/watchdog.h"

namespace eagerpipe {

// Plain values as the bytes that `Peers::Gather` carries, and back.
template <typename Value>
std::string PackValues(std::span<const Value> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename Value>
std::vector<Value> UnpackValues(const std::string& bytes) {
  std::vector<Value> values(bytes.size() / sizeof(Value));
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

// One rank's place in a run: its group, its watchdog, and the waits and collectives built on them.
class Peers {
 public:
  // `group` outlives this. Until `StartTraining`, waits get at least ten minutes, since loading weights and
  // building kernels take longer than any step.
  Peers(Group& group, Seconds timeout);

  void StartTraining() { watchdog_.SetTimeout(timeout_); }
  void StopTraining() { watchdog_.SetTimeout(StartUpTimeout()); }

  // A GPU rank has a core to spare, and spins to launch transfers promptly. A CPU rank sleeps between polls.
  void SetSpinning(bool spin) { spin_ = spin; }

  Group& group() { return group_; }
  Watchdog& watchdog() { return watchdog_; }
  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }

  // Polls until `done` says so, backing off.
  void PollUntil(const std::function<bool()>& done) const;

  // The same, after telling the watchdog `activity`.
  void Await(std::string activity, const std::function<bool()>& done);

  // The rest are collective. `when` tells the watchdog where the run is, as in "in step 3".

  std::vector<std::string> Gather(const std::string& mine, const std::string& when);
  void Sum(std::span<double> values, const std::string& when) { Sum(values, Everyone(), when); }

  // The same all-reduce among `members` alone, of which this rank is one.
  void Sum(std::span<double> values, const Members& members, const std::string& when);

  // The error of the lowest rank that has one, on every rank. It names that rank unless all have it.
  absl::Status Agree(const absl::Status& mine, const std::string& when = "while starting");

 private:
  Seconds StartUpTimeout() const { return std::max(timeout_, Seconds(600)); }
  Members Everyone() const { return {.count = size()}; }

  // Folds every rank's bytes together in rank order, and gives all ranks the result. It runs on a binomial
  // tree of plain messages, not on MPI's collectives, so that a rank that hangs can be named.
  std::string AllReduce(std::string mine, const Members& members,
                        const std::function<void(std::string&, const std::string&)>& fold,
                        const std::string& when);
  void SendString(int peer, const std::string& bytes);
  std::string ReceiveString(int peer);

  Group& group_;
  Seconds timeout_;
  bool spin_ = false;
  Watchdog watchdog_;
};

}  // namespace eagerpipe
