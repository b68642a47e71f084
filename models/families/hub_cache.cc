#include "models/families/hub_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/base/json_file.h"

namespace eagerpipe {
namespace {

bool IsPartOfHubName(const std::string& part) {
  const auto is_letter = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  return !part.empty() && is_letter(part.front()) && is_letter(part.back()) &&
         !absl::StrContains(part, "--") &&
         std::ranges::all_of(part, [&](char c) { return is_letter(c) || c == '-' || c == '.'; });
}

std::string VariableOr(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// huggingface_hub expands ~ and variables itself, so a value that no shell has read may hold them.
std::string ExpandPath(std::string path) {
  if (path == "~" || path.starts_with("~/")) {
    const passwd* user = getpwuid(getuid());
    path.replace(0, 1, VariableOr("HOME", user != nullptr ? user->pw_dir : "~"));
  }
  std::map<std::string, std::string> values;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    values["$" + variable.first] = values["${" + variable.first + "}"] = variable.second;
  }
  return absl::StrReplaceAll(path, values);
}

}  // namespace

bool IsHubName(const std::string& name) {
  const std::vector<std::string> parts = absl::StrSplit(name, '/');
  return parts.size() == 2 && std::ranges::all_of(parts, IsPartOfHubName);
}

std::filesystem::path HubCacheFolder() {
  const std::string home = VariableOr("HF_HOME", VariableOr("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
  return ExpandPath(VariableOr("HF_HUB_CACHE", VariableOr("HUGGINGFACE_HUB_CACHE", home + "/hub")));
}

std::optional<std::filesystem::path> FindSnapshot(const std::string& hub_name) {
  const std::filesystem::path repository =
      HubCacheFolder() / ("models--" + absl::StrReplaceAll(hub_name, {{"/", "--"}}));
  std::string commit = ReadTextFile(repository / "refs" / "main").value_or("");
  absl::StripAsciiWhitespace(&commit);
  const std::filesystem::path snapshot = repository / "snapshots" / commit;
  if (std::error_code ignored; commit.empty() || !std::filesystem::is_directory(snapshot, ignored))
    return std::nullopt;
  return snapshot;
}

// Subfolders hold the same weights in other formats, which can double the download.
std::string HowToDownload(const std::string& hub_name) {
  return absl::StrCat("Download it with the hf command of `pip install huggingface_hub`:\n  hf download ",
                      hub_name, " --exclude '*/*'");
}

}  // namespace eagerpipe
