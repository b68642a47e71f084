#include "launch/console.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "launch/world.h"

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
  if (!StartedByLauncher()) return true;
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

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<int> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  const auto is_numeric = [&](size_t column) {
    return std::all_of(rows.begin() + 1, rows.end(),
                       [=](const auto& row) { return absl::ascii_isdigit(row[column][0]); });
  };
  for (size_t i = 0; i < widths.size(); ++i) widths[i] *= is_numeric(i) ? 1 : -1;
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) absl::StrAppendFormat(&text, "%*s  ", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  return text;
}

std::string Wrap(const std::string& text, int indent) {
  constexpr size_t kColumns = 100;
  std::string wrapped, line;
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    if (!line.empty() && line.size() + 1 + word.size() > kColumns) wrapped += std::exchange(line, "") + "\n";
    absl::StrAppend(&line, std::string(line.empty() ? indent : 1, ' '), word);
  }
  return wrapped + line + "\n";
}

std::string WithCommas(double number) {
  std::string text = absl::StrFormat("%.0f", number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, ",");
  return text;
}

std::string FormatDuration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return absl::StrFormat("%ds", whole);
  if (whole < 3600) return absl::StrFormat("%dm%02ds", whole / 60, whole % 60);
  return absl::StrFormat("%dh%02dm", whole / 3600, whole / 60 % 60);
}

ProgressLine::ProgressLine() : terminal_(OutputIsTerminal()) {}

void ProgressLine::Show(const std::string& line, bool is_last) {
  const auto now = std::chrono::steady_clock::now();
  ++updates_;
  const bool is_due =
      terminal_ ? now - last_printed_ >= std::chrono::milliseconds(100)
                : updates_ <= 10 || updates_ % 10 == 0 || now - last_printed_ >= std::chrono::seconds(10);
  if (!is_due && !is_last) return;
  last_printed_ = now;
  open_ = terminal_;
  Print(terminal_ ? "\r" + line + "\x1b[K" : line + "\n");
}

void ProgressLine::End() {
  if (std::exchange(open_, false)) Print("\n");
}

}  // namespace eagerpipe
