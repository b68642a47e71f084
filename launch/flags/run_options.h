#pragma once

#include "launch/flags/settings.h"
#include "runtime/train/pipeline_setup.h"
#include "runtime/train/run.h"
#include "runtime/train/training_loop.h"

// From flags to the options of runtime/train. Nothing here can fail: resolve.h has refused bad flags.
namespace eagerpipe {

PipelineOptions PipelineOptionsOf(const Settings& settings, DeviceKind device);

RunOptions RunOptionsOf(Command command, const Settings& settings, const RunSpec& spec);

// All but the way to stop, which is the process's business. `find_horizon` keeps a copy of `settings`.
TrainingOptions TrainingOptionsOf(const Settings& settings);

}  // namespace eagerpipe
