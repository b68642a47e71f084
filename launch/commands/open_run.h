#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/train/resume.h"
#include "runtime/train/run.h"

// From flags to what a `Run` is made of. Calls that take `peers` are collective, and give every rank the same
// status.
namespace eagerpipe {

// On the devices that the flags ask for.
absl::StatusOr<Cluster> JoinCluster(const Settings& settings, Peers& peers);

// Opens the model's config and the data. `saved` is what a checkpoint says of the model, if one will be
// loaded.
absl::StatusOr<RunInputs> OpenInputs(Command command, const Settings& settings,
                                     const std::optional<SavedModel>& saved, const Cluster& cluster,
                                     Peers& peers);

// As `train` would on one rank, without a look at the model's weights.
absl::StatusOr<RunInputs> OpenInputsToPlan(const Settings& settings, const std::optional<SavedModel>& saved,
                                           DeviceKind device);

}  // namespace eagerpipe
