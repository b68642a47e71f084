#include "comm/watchdog.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_format.h"

namespace eagerpipe {

Watchdog::Watchdog(int rank, Seconds timeout)
    : rank_(rank), timeout_(timeout), thread_([this] { Watch(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Watchdog::SetTimeout(Seconds timeout) {
  const std::scoped_lock lock(mutex_);
  timeout_ = timeout;
  last_progress_ = std::chrono::steady_clock::now();
  changed_.notify_one();
}

void Watchdog::Report(std::string activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = std::move(activity);
  last_progress_ = std::chrono::steady_clock::now();
}

void Watchdog::AddPauses(int change) {
  const std::scoped_lock lock(mutex_);
  pauses_ += change;
  last_progress_ = std::chrono::steady_clock::now();
}

void Watchdog::Watch() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (pauses_ > 0) last_progress_ = std::chrono::steady_clock::now();
    const Seconds left = timeout_ - (std::chrono::steady_clock::now() - last_progress_);
    if (left.count() <= 0) break;
    changed_.wait_for(lock, left);
  }
  if (stopping_) return;
  absl::FPrintF(stderr,
                "eagerpipe: rank %d made no progress for %g s %s. A rank, its host or the network may be "
                "down; raise --timeout-s if such a wait is normal.\n",
                rank_, timeout_.count(), activity_);
  // The first exit makes the launcher kill the other ranks, so give them time to say what they wait for.
  std::this_thread::sleep_for(std::chrono::seconds(1));
  std::_Exit(kExitCode);
}

}  // namespace eagerpipe
