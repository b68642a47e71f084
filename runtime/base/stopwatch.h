#pragma once

#include <chrono>
#include <utility>

namespace eagerpipe {

using Seconds = std::chrono::duration<double>;

// The host's steady clock, which all its processes share.
inline double HostMilliseconds() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

// Time on the host's steady clock.
class Stopwatch {
 public:
  double Milliseconds() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

  // Also starts again.
  double LapMilliseconds() { return std::exchange(*this, Stopwatch()).Milliseconds(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace eagerpipe
