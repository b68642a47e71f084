#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "runtime/base/stopwatch.h"

namespace eagerpipe {

// Ends the process, saying what it was waiting for, when its rank makes no progress. It has its own thread
// and needs neither MPI nor the GPU, so it works when the main thread is stuck inside either.
class Watchdog {
 public:
  static constexpr int kExitCode = 3;

  Watchdog(int rank, Seconds timeout);
  ~Watchdog();

  // While one lives, no wait is too long. It is for work that takes as long as a disk does.
  class Pause {
   public:
    explicit Pause(Watchdog& watchdog) : watchdog_(watchdog) { watchdog_.AddPauses(1); }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { watchdog_.AddPauses(-1); }

   private:
    Watchdog& watchdog_;
  };

  void SetTimeout(Seconds timeout);

  // Counts as progress. `activity` continues "no progress for 60 s ...", as in "in step 3, waiting for ...".
  void Report(std::string activity);

 private:
  void AddPauses(int change);
  void Watch();

  int rank_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Seconds timeout_;
  std::string activity_ = "while starting";
  std::chrono::steady_clock::time_point last_progress_ = std::chrono::steady_clock::now();
  int pauses_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace eagerpipe
