#include "runtime/base/status.h"

#include <cstdio>
#include <cstdlib>

namespace eagerpipe {

void Die(absl::string_view message) {
  absl::FPrintF(stderr, "eagerpipe: %s\n", message);
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace eagerpipe
