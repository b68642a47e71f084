#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace eagerpipe {

// Writes to standard output at once.
void Print(const std::string& text);

// One line that is rewritten in place on a terminal. Elsewhere it prints plain lines: the first ten, every
// tenth after that, and at least one every ten seconds.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine() { End(); }

  void Show(const std::string& line, bool is_last);

  // From now on, prints a plain line at each multiple of `interval`, counting on from `updates`.
  void PrintEvery(int64_t interval, int64_t updates);

  // Moves past the line, so that other text can be printed.
  void End();

 private:
  bool terminal_;
  bool open_ = false;
  int64_t updates_ = 0, interval_ = 0;
  std::chrono::steady_clock::time_point last_printed_;
};

}  // namespace eagerpipe
