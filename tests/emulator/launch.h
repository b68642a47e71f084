#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "tests/emulator/grid.h"

// What rewrite_cuda.py turns a launch into. As under nvcc, the caller sets a configuration and then calls the
// kernel's function, which enqueues its body.
namespace eagerpipe::emulator {

struct LaunchBounds {
  unsigned threads = kMaxBlockThreads, blocks = 0;
};

// While this is off, launches are checked and not run.
inline bool run_kernels = true;

void Configure(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);
void Launch(const char* name, LaunchBounds bounds, std::function<void()> body);

}  // namespace eagerpipe::emulator
