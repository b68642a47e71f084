#pragma once

#include <cstdint>

#include "scheduler/schedule.h"

namespace eagerpipe {

// A random schedule that can finish: stages placed anywhere (each rank gets one at least), any order of jobs
// that respects the data flow, and B or I and W at random. Each stage takes its micro-batches in order.
Schedule RandomSchedule(int ranks, int stages, int micro_batches, uint64_t seed, int slices = 1);

}  // namespace eagerpipe
