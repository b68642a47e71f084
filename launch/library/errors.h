#pragma once

#include <eagerpipe.h>

#include <string>

#include "absl/status/status.h"

namespace eagerpipe {

inline void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw api::Error(std::string(status.message()));
}

// Why the registered schedule `name` gave nothing when it was last built, if so. It is then forgotten.
absl::Status TakeScheduleFailure(const std::string& name);

}  // namespace eagerpipe
