#pragma once

#include <cuda_runtime_api.h>

#include <functional>

// One worker thread stands for all the GPUs of a process. It takes work in any order that CUDA allows, chosen
// at random: each stream's in order, and starting none before earlier work in the same hardware queue.
namespace eagerpipe::emulator {

// Of each GPU, from CUDA_DEVICE_MAX_CONNECTIONS. Streams take them in turn.
int HardwareQueues();

// During a capture, the work goes into the graph.
void Enqueue(cudaStream_t stream, std::function<void()> work);

// For work that waits for other work. `poll` is called until it returns true, and cannot be captured.
void EnqueueWaiting(cudaStream_t stream, std::function<bool()> poll);

// For calls that would invalidate a capture on this thread.
void RequireNoCapture();

}  // namespace eagerpipe::emulator
