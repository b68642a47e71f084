#pragma once

#include "runtime/checkpoint/hf_export.h"

namespace eagerpipe {

// Collective. Writes `target`, given only the weights that train. Frozen ones are read from the base model,
// which has them unrounded, and each gets its adapter added. If the base model is gone or has changed, it
// is a FailedPrecondition error.
absl::Status WriteExport(HfExport target, HfExport::Weights trained, int64_t step, Peers& peers);

}  // namespace eagerpipe
