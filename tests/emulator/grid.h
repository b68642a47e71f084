#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

// A kernel's threads, as fibers of one host thread. Blocks run one after another, and each warp runs as far
// as it can before the next starts, so a missing barrier shows in one of the two orders.
namespace eagerpipe::emulator {

inline constexpr unsigned kWarpSize = 32, kMaxBlockThreads = 1024;

struct Kernel {
  const char* name;
  dim3 grid, block;
  std::function<void()> body;  // of one thread
  bool reverse;                // the order of blocks, warps and lanes
};

void RunGrid(const Kernel& kernel);

// Counts the blocks that have started.
extern uint64_t blocks_started;

// The rest is for a kernel's threads.

unsigned Lane();

// Waits for the block's threads that have not returned, which must all wait at this `line`. True if any
// voted.
bool Barrier(int line, bool vote);

struct WarpValues {
  const uint64_t* by_lane;
  unsigned lanes;  // a bit for each that gave a value
};

// Waits for the lanes of `mask` that have not returned. Like a shuffle, it does not order memory.
WarpValues Exchange(unsigned mask, uint64_t value);
void WarpBarrier();

// Names the kernel and the thread.
[[noreturn]] void FailInKernel(const char* what);

}  // namespace eagerpipe::emulator
