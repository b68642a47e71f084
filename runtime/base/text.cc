#include "runtime/base/text.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace eagerpipe {

size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 0; i < to.size(); ++i) {
      diagonal = std::exchange(row[i + 1],
                               std::min({row[i] + 1, row[i + 1] + 1, diagonal + (letter == to[i] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::vector<std::string> SplitList(const std::string& list) {
  std::vector<std::string> items = absl::StrSplit(list, ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

std::string Nearest(const std::string& word, const std::vector<std::string>& known) {
  return std::ranges::min(known, {}, [&](const std::string& name) { return EditDistance(word, name); });
}

std::string FormatBytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 102.4 ? absl::StrFormat("%.1f MiB", mebibytes)
                           : absl::StrFormat("%.2f GiB", mebibytes / 1024);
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

}  // namespace eagerpipe
