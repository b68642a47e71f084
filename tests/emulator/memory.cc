// The CUDA runtime's memory, copies and sharing between processes.
#include "tests/emulator/memory.h"

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/emulator/gpus.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

// Null unless AddressSanitizer is linked.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* start, size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace eagerpipe::emulator {
namespace {

enum class Kind : uint8_t { kDevice, kPinned, kOpened, kSeparate };

struct Allocation {
  size_t bytes;
  Kind kind;
  int gpu;
  std::optional<SharedFile> file;
  std::map<std::pair<std::byte*, size_t>, std::byte*> separate_copies;
};

struct IpcHandle {
  SharedFile file;
  size_t bytes;
};

const size_t kPage = getpagesize();
const int kDeviceKey = pkey_alloc(0, PKEY_DISABLE_ACCESS);  // before any thread starts; -1 without such keys

std::recursive_mutex mutex;
std::map<std::byte*, Allocation>& allocations = *new std::map<std::byte*, Allocation>;
std::array<size_t, kGpus> bytes_in_use;

size_t WholePages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }
size_t GpuBytes() { return static_cast<size_t>(NumberOr("memory-mib", 6 << 10)) << 20; }

// For the few copies that the runtime itself makes on a host thread.
class HostAccess {
 public:
  HostAccess() { LetThisThreadUseDeviceMemory(); }
  HostAccess(const HostAccess&) = delete;
  ~HostAccess() {
    if (kDeviceKey >= 0) pkey_set(kDeviceKey, PKEY_DISABLE_ACCESS);
  }
};

// With no keys, -1 makes this a plain mprotect.
void Protect(std::byte* data, size_t bytes, Kind kind) {
  pkey_mprotect(data, WholePages(bytes), PROT_READ | PROT_WRITE, kind == Kind::kPinned ? -1 : kDeviceKey);
}

// Zeros, between two pages that fault.
std::byte* Map(size_t bytes, Kind kind) {
  void* pages = mmap(nullptr, WholePages(bytes) + 2 * kPage, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(pages != MAP_FAILED, "the host has room for the emulated memory");
  std::byte* data = static_cast<std::byte*>(pages) + kPage;
  Protect(data, bytes, kind);
  if (__asan_poison_memory_region != nullptr)
    __asan_poison_memory_region(data + bytes, WholePages(bytes) - bytes);
  const std::lock_guard lock(mutex);
  allocations[data] = {bytes, kind, CurrentGpu()};
  return data;
}

void Unmap(std::byte* data, Kind kind) {
  const std::lock_guard lock(mutex);
  const auto node = allocations.extract(data);
  Require(node && node.mapped().kind == kind, "memory is freed as it was allocated");
  const Allocation& allocation = node.mapped();
  for (const auto& [place, copy] : allocation.separate_copies) Unmap(copy, Kind::kSeparate);
  if (allocation.file) close(allocation.file->descriptor);
  if (kind == Kind::kDevice) bytes_in_use[allocation.gpu] -= allocation.bytes;
  const size_t mapped = WholePages(allocation.bytes);
  if (__asan_unpoison_memory_region != nullptr)
    __asan_unpoison_memory_region(data + allocation.bytes, mapped - allocation.bytes);
  munmap(data - kPage, mapped + 2 * kPage);
}

// Null for the host's pageable memory.
Allocation* Find(const void* data, size_t bytes) {
  auto* start = static_cast<std::byte*>(const_cast<void*>(data));
  const std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return nullptr;
  auto& [first, allocation] = *--found;
  if (start >= first + allocation.bytes) return nullptr;
  Require(start + bytes <= first + allocation.bytes, "a range stays inside its allocation");
  return &allocation;
}

cudaError_t Allocate(void** data, size_t bytes, Kind kind) {
  RequireNoCapture();
  if (kind == Kind::kDevice) {
    const std::lock_guard lock(mutex);
    if (bytes_in_use[CurrentGpu()] + bytes > GpuBytes()) return Report(cudaErrorMemoryAllocation);
    bytes_in_use[CurrentGpu()] += bytes;
  }
  *data = Map(bytes, kind);
  constexpr size_t kMostPoisoned = 1 << 20;  // touching more would take most of a small test's time
  const HostAccess access;
  std::memset(*data, 0xFF, std::min(bytes, kMostPoisoned));  // NaN, until it is written
  return cudaSuccess;
}

cudaError_t Free(void* data, Kind kind) {
  if (data == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  Unmap(static_cast<std::byte*>(data), kind);
  return cudaSuccess;
}

// Large runs of zeros are given back to the system, so an arena costs only what a run touches.
void Fill(std::byte* data, int value, size_t bytes, bool is_private) {
  const bool whole_pages = reinterpret_cast<uintptr_t>(data) % kPage == 0 && bytes >= 256 * kPage;
  const size_t dropped = value == 0 && is_private && whole_pages ? bytes / kPage * kPage : 0;
  if (dropped > 0) madvise(data, dropped, MADV_DONTNEED);
  std::memset(data + dropped, value, bytes - dropped);
}

}  // namespace

void LetThisThreadUseDeviceMemory() {
  if (kDeviceKey >= 0) pkey_set(kDeviceKey, 0);
}

bool IsOnDevice(const void* data) {
  const Allocation* allocation = Find(data, 0);
  return allocation != nullptr && allocation->kind != Kind::kPinned && allocation->gpu == CurrentGpu();
}

void RequireOnDevice(const void* data, size_t bytes, const char* rule) {
  Require(bytes == 0 || (Find(data, bytes) != nullptr && IsOnDevice(data)), rule);
}

std::byte* SeparateCopyOf(std::byte* place, size_t bytes) {
  const std::lock_guard lock(mutex);
  std::byte*& copy = Find(place, bytes)->separate_copies[{place, bytes}];
  if (copy == nullptr) copy = Map(bytes, Kind::kSeparate);
  return copy;
}

SharedFile SharedFile::Create() { return {getpid(), memfd_create("emulator", MFD_CLOEXEC)}; }

std::byte* SharedFile::Map(size_t bytes, void* over) const {
  const int file = open(absl::StrCat("/proc/", process, "/fd/", descriptor).c_str(), O_RDWR | O_CLOEXEC);
  Require(file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0,
          "the process that shares memory is alive, and on this host");
  void* data = mmap(over, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (over ? MAP_FIXED : 0), file, 0);
  Require(data != MAP_FAILED, "the host has room for the emulated memory");
  close(file);
  return static_cast<std::byte*>(data);
}

}  // namespace eagerpipe::emulator

using namespace eagerpipe::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const std::lock_guard lock(mutex);
  *total_bytes = GpuBytes();
  *free_bytes = *total_bytes - bytes_in_use[CurrentGpu()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return Allocate(data, bytes, Kind::kDevice); }
cudaError_t cudaMallocHost(void** data, size_t bytes) { return Allocate(data, bytes, Kind::kPinned); }
cudaError_t cudaFree(void* data) { return Free(data, Kind::kDevice); }
cudaError_t cudaFreeHost(void* data) { return Free(data, Kind::kPinned); }

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  RequireOnDevice(data, bytes, "cudaMemsetAsync takes device memory");
  const Allocation& allocation = *Find(data, bytes);
  const bool is_private = allocation.kind != Kind::kOpened && !allocation.file;
  Enqueue(stream, [=] { Fill(static_cast<std::byte*>(data), value, bytes, is_private); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const bool is_pageable = Find(to, bytes) == nullptr || Find(from, bytes) == nullptr;
  Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return is_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

// The allocation's pages are replaced by those of a file with the same content.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  cudaDeviceSynchronize();
  const std::lock_guard lock(mutex);
  const auto found = allocations.find(static_cast<std::byte*>(data));
  if (found == allocations.end() || found->second.kind != Kind::kDevice) return Report(cudaErrorInvalidValue);
  Allocation& allocation = found->second;
  if (!allocation.file) {
    const HostAccess access;
    allocation.file = SharedFile::Create();
    Require(
        write(allocation.file->descriptor, data, allocation.bytes) == static_cast<ssize_t>(allocation.bytes),
        "the host has room for the emulated memory");
    Protect(allocation.file->Map(allocation.bytes, data), allocation.bytes, Kind::kDevice);
  }
  const IpcHandle ours{*allocation.file, allocation.bytes};
  std::memcpy(handle->reserved, &ours, sizeof(ours));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  IpcHandle ours;
  std::memcpy(&ours, handle.reserved, sizeof(ours));
  if (ours.file.process == getpid()) return Report(cudaErrorDeviceUninitialized);
  *data = Map(ours.bytes, Kind::kOpened);
  Protect(ours.file.Map(ours.bytes, *data), ours.bytes, Kind::kOpened);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* data) { return Free(data, Kind::kOpened); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
