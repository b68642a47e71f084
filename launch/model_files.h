#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/resume.h"
#include "launch/run.h"

namespace eagerpipe {

// The files that a run's checkpoints and export carry: --model's or the checkpoint's, made to fit what it
// trains on. `notes` gets a line for each thing that an export will lack.
absl::StatusOr<HfFiles> ChooseHfFiles(const Settings& settings, const Resume& resume, const Run& run,
                                      std::vector<std::string>& notes);

}  // namespace eagerpipe
