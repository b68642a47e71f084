#pragma once

#include <cstddef>

// Each allocation has pages of its own, and AddressSanitizer is told where it ends. Where the processor has
// protection keys, a host thread that touches device memory faults, as it would beside a GPU.
namespace eagerpipe::emulator {

void LetThisThreadUseDeviceMemory();

// `rule` is broken unless the range lies inside one allocation on the current GPU.
void RequireOnDevice(const void* data, size_t bytes, const char* rule);

bool IsOnDevice(const void* data);

// Zeros that stand in for `bytes` at `place`, and are freed with the allocation that holds `place`. The same
// arguments give the same memory.
std::byte* SeparateCopyOf(std::byte* place, size_t bytes);

// A file in memory that other processes can map while this one keeps it open.
struct SharedFile {
  static SharedFile Create();

  // Grows the file to `bytes`. With `over`, the mapping replaces the pages there.
  std::byte* Map(size_t bytes, void* over = nullptr) const;

  int process, descriptor;
};

}  // namespace eagerpipe::emulator
