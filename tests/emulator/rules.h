#pragma once

#include <string>
#include <string_view>

namespace eagerpipe::emulator {

// Ends the process with code 86. On a GPU the same mistake may hang, crash or pass unnoticed.
[[noreturn]] void Fail(std::string_view message);

// `rule` says what should hold.
inline void Require(bool holds, const char* rule) {
  if (!holds) Fail(std::string("broken rule: ") + rule);
}

// Whether the comma-separated list in $EAGERPIPE_EMULATOR has `word`. docs/testing.md lists the words.
bool IsSet(std::string_view word);

// The N of `word`=N in that list.
int NumberOr(std::string_view word, int fallback);

}  // namespace eagerpipe::emulator
