#include "runtime/data/data_paths.h"

#include <glob.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <optional>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {
namespace {

// Any file of a Megatron data set stands for its .bin.
std::string TokensPath(const std::string& path) {
  for (const char* suffix : {kIndexSuffix, kMaskSuffix, kRecordSuffix}) {
    if (absl::string_view prefix = path; absl::ConsumeSuffix(&prefix, suffix)) {
      return absl::StrCat(prefix, kTokensSuffix);
    }
  }
  return path;
}

// In byte order, so that no locale changes which sample stands where.
std::set<std::string> GlobTokenFiles(const std::string& pattern) {
  glob_t matches{};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &matches);
  std::set<std::string> paths;
  for (size_t i = 0; i < matches.gl_pathc; ++i) paths.insert(TokensPath(matches.gl_pathv[i]));
  globfree(&matches);
  return paths;
}

absl::StatusOr<std::set<std::string>> ExpandDataPath(const std::string& item) {
  if (PathExists(item + kIndexSuffix)) return std::set{item + kTokensSuffix};
  if (std::error_code ignored; std::filesystem::is_directory(item, ignored)) {
    return Invalid("%s is a folder; name the files in it, as in '%s'", item,
                   (std::filesystem::path(item) / "*.bin").string());
  }
  if (PathExists(item)) return std::set{TokensPath(item)};
  for (const std::string& pattern : {item, item + kTokensSuffix}) {
    if (std::set<std::string> paths = GlobTokenFiles(pattern); !paths.empty()) return paths;
  }
  return Invalid("cannot read %s: no file or Megatron prefix matches it", item);
}

std::optional<double> BlendWeight(const std::string& item) {
  double weight = 0;
  return absl::SimpleAtod(item, &weight) ? std::optional(weight) : std::nullopt;
}

absl::StatusOr<DataSource> FindSource(const std::vector<std::string>& items, double weight) {
  DataSource source{.name = absl::StrJoin(items, ","), .weight = weight};
  for (const std::string& item : items) {
    EP_ASSIGN_OR_RETURN(const std::set<std::string> paths, ExpandDataPath(item));
    source.paths.insert(source.paths.end(), paths.begin(), paths.end());
  }
  return source;
}

}  // namespace

absl::StatusOr<std::vector<DataSource>> FindSources(const std::vector<std::string>& items) {
  if (items.empty()) return Invalid("expected a path");
  const auto is_weight = [](const std::string& item) {
    return BlendWeight(item) && !ExpandDataPath(item).ok();
  };
  if (std::ranges::none_of(items, is_weight)) {
    EP_ASSIGN_OR_RETURN(DataSource source, FindSource(items, 1));
    return std::vector{std::move(source)};
  }
  std::vector<DataSource> sources;
  for (size_t i = 0; i < items.size(); i += 2) {
    const double weight = BlendWeight(items[i]).value_or(0);
    if (!std::isnormal(weight) || weight < 0 || i + 1 == items.size()) {
      return Invalid("a blend is a weight above 0 and a path, in turn, as in 0.7,a,0.3,b; '%s' does not fit",
                     items[i]);
    }
    EP_ASSIGN_OR_RETURN(sources.emplace_back(), FindSource({items[i + 1]}, weight));
  }
  return sources;
}

}  // namespace eagerpipe
