#pragma once

#include <memory>

#include "kernels/device/cpu_device.h"
#include "kernels/ops.h"

namespace eagerpipe {

// Results never depend on `threads`.
std::unique_ptr<Ops> CreateCpuOps(CpuStream& stream, int threads);

}  // namespace eagerpipe
