#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/train/resume.h"
#include "runtime/train/run.h"

namespace eagerpipe {

// The files that a run's checkpoints and export carry: --model's or the checkpoint's, made to fit what it
// trains on. `takes_steps` is false for a run that only converts weights. `notes` gets a line for each thing
// that an export will lack.
absl::StatusOr<HfFiles> ChooseHfFiles(const Resume& resume, const Run& run, bool takes_steps,
                                      std::vector<std::string>& notes);

}  // namespace eagerpipe
