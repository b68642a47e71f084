#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/ops.h"

namespace eagerpipe {

absl::StatusOr<std::unique_ptr<Ops>> CreateCudaOps(Device& gpu, Stream& stream, const OpsOptions& options);

}  // namespace eagerpipe
