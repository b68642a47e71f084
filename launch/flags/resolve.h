#pragma once

#include <algorithm>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/flags/model_options.h"
#include "launch/flags/settings.h"
#include "runtime/base/stopwatch.h"
#include "runtime/engine/run_spec.h"

// From flags to what the runtime takes: fills in defaults, and refuses flags that contradict each other.
namespace eagerpipe {

// The named ones, then auto.
std::vector<std::string> AllSchedules();

// `ranks` is how many there are in all.
absl::StatusOr<Grid> ResolveGrid(const Settings& settings, int ranks);

absl::StatusOr<int> ResolveMicroBatches(const Settings& settings, const ScheduleChoice& choice);
int SlicesOf(const Settings& settings, const ScheduleChoice& choice);

// One for `train` and `plan`. For `bench`, each that it compares, with overlap off and on.
absl::StatusOr<std::vector<ScheduleChoice>> ResolveSchedules(Command command, const Settings& settings);

std::string LinkName(const Settings& settings, DeviceKind device);

// `over_sockets` if NCCL would carry every transfer over TCP.
absl::StatusOr<RunSpec> ResolveRunSpec(Command command, const Settings& settings, const ModelConfig& model,
                                       int ranks, DeviceKind device, bool over_sockets);

// How long to wait for a folder's lock: the ranks of a killed job linger.
inline Seconds LockPatience(const Settings& settings) { return Seconds(std::min(10.0, settings.timeout_s)); }

// `from_scratch` is for random weights.
absl::StatusOr<Balancing> ResolveBalancing(const Settings& settings, const ModelConfig& model,
                                           bool from_scratch);

std::optional<int64_t> MemoryLimitBytes(const Settings& settings);

}  // namespace eagerpipe
