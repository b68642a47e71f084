#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace eagerpipe {

// Writes to standard output at once.
void Print(const std::string& text);

// Aligned columns under a header row. A column whose cells all start with a digit aligns right.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// `text` broken into lines of at most 100 columns, each after `indent` spaces.
std::string Wrap(const std::string& text, int indent);

// "12,345"
std::string WithCommas(double number);

// "45s", "12m05s" or "3h20m".
std::string FormatDuration(double seconds);

// One line that is rewritten in place on a terminal. Elsewhere it prints plain lines: the first ten, every
// tenth after that, and at least one every ten seconds.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine() { End(); }

  void Show(const std::string& line, bool is_last);

  // Moves past the line, so that other text can be printed.
  void End();

 private:
  bool terminal_;
  bool open_ = false;
  int64_t updates_ = 0;
  std::chrono::steady_clock::time_point last_printed_;
};

}  // namespace eagerpipe
