#include "tests/emulator/rules.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/str_split.h"

namespace eagerpipe::emulator {
namespace {

// Read anew each time, so that a test can change it.
std::map<std::string, std::string, std::less<>> Settings() {
  static const std::set<std::string> known = {"reverse",
                                              "memory-mib",
                                              "driver",
                                              "nccl-mib",
                                              "nccl-system-error",
                                              "cublas-loose",
                                              "cublas-skips",
                                              "cudnn-mib",
                                              "no-cudnn",
                                              "no-ragged",
                                              "not-hopper",
                                              "only-ragged",
                                              "wrong-forward",
                                              "wrong-dq",
                                              "wrong-dk",
                                              "wrong-dv",
                                              "unwritten-row",
                                              "ignores-documents",
                                              "coarse-rounding",
                                              "ignores-window",
                                              "no-cutlass",
                                              "wrong-cutlass",
                                              "ignores-earlier-keys",
                                              "wrong-earlier-dk"};
  const char* text = std::getenv("EAGERPIPE_EMULATOR");
  std::map<std::string, std::string, std::less<>> settings;
  for (const absl::string_view entry : absl::StrSplit(text == nullptr ? "" : text, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> setting = absl::StrSplit(entry, '=');
    if (!known.contains(setting.first)) Fail("EAGERPIPE_EMULATOR has no setting " + setting.first);
    settings.insert(setting);
  }
  return settings;
}

}  // namespace

void Fail(std::string_view message) {
  constexpr int kExitCode = 86;
  std::fprintf(stderr, "emulator: %s\n", std::string(message).c_str());
  std::_Exit(kExitCode);
}

bool IsSet(std::string_view word) { return Settings().contains(word); }

int NumberOr(std::string_view word, int fallback) {
  const auto settings = Settings();
  const auto found = settings.find(word);
  return found == settings.end() ? fallback : std::stoi(found->second);
}

}  // namespace eagerpipe::emulator
