#include "launch/console/console.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <utility>

#include "absl/strings/match.h"
#include "comm/launcher.h"

namespace eagerpipe {
namespace {

std::string StandardOutputOf(const std::string& process) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/" + process + "/fd/1", ignored);
}

std::string ParentOf(const std::string& process) {
  std::ifstream status("/proc/" + process + "/status");
  std::string word;
  while (status >> word && word != "PPid:") {
  }
  return status >> word ? word : "0";
}

// Open MPI gives every rank a pseudo-terminal, even when its own output goes to a file. What counts is the
// output of the launcher: the first ancestor that does not share ours.
bool OutputIsTerminal() {
  if (isatty(STDOUT_FILENO) == 0) return false;
  if (!ReadLauncher()) return true;
  const std::string mine = StandardOutputOf("self");
  std::string process = ParentOf("self");
  while (process != "0" && StandardOutputOf(process) == mine) process = ParentOf(process);
  const std::string launchers = StandardOutputOf(process);
  return absl::StartsWith(launchers, "/dev/pts/") || absl::StartsWith(launchers, "/dev/tty");
}

}  // namespace

void Print(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

ProgressLine::ProgressLine() : terminal_(OutputIsTerminal()) {}

void ProgressLine::PrintEvery(int64_t interval, int64_t updates) {
  terminal_ = false;
  interval_ = interval;
  updates_ = updates;
}

void ProgressLine::Show(const std::string& line, bool is_last) {
  const auto now = std::chrono::steady_clock::now();
  ++updates_;
  const bool is_due =
      interval_ > 0 ? updates_ % interval_ == 0
      : terminal_   ? now - last_printed_ >= std::chrono::milliseconds(100)
                    : updates_ <= 10 || updates_ % 10 == 0 || now - last_printed_ >= std::chrono::seconds(10);
  if (!is_due && !is_last) return;
  last_printed_ = now;
  open_ = terminal_;
  // Wrapping is off while the line is written, since a return goes back over one row of the screen only.
  Print(terminal_ ? "\x1b[?7l\r" + line + "\x1b[K\x1b[?7h" : line + "\n");
}

void ProgressLine::End() {
  if (std::exchange(open_, false)) Print("\n");
}

}  // namespace eagerpipe
