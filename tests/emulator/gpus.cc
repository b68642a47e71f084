// The CUDA runtime's devices, errors and launches.
#include "tests/emulator/gpus.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tests/emulator/cuda_language.h"  // so that it is linted
#include "tests/emulator/launch.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

namespace eagerpipe::emulator {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_ordinal = 0;
thread_local Configuration configuration;

// CUDA reads the list up to its first invalid entry.
const std::vector<int>& VisibleGpus() {
  static const std::vector<int> visible = [] {
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    std::vector<int> gpus(list == nullptr ? kGpus : 0);
    std::iota(gpus.begin(), gpus.end(), 0);
    for (const absl::string_view entry : absl::StrSplit(list == nullptr ? "" : list, ',')) {
      int gpu = 0;
      if (!absl::SimpleAtoi(entry, &gpu) || gpu < 0 || gpu >= kGpus) break;
      gpus.push_back(gpu);
    }
    return gpus;
  }();
  return visible;
}

cudaError_t CheckOrdinal(int ordinal) {
  return ordinal >= 0 && ordinal < std::ssize(VisibleGpus()) ? cudaSuccess : Report(cudaErrorInvalidDevice);
}

bool CanLaunch(const Configuration& wanted, LaunchBounds bounds) {
  const auto within = [](uint64_t value, uint64_t most) { return value >= 1 && value <= most; };
  const auto [grid, block, shared_bytes, stream] = wanted;
  return within(uint64_t{block.x} * block.y * block.z, std::min(bounds.threads, kMaxBlockThreads)) &&
         within(block.z, 64) && within(grid.x, INT32_MAX) && within(grid.y, 65535) && within(grid.z, 65535) &&
         shared_bytes <= 48 << 10;
}

}  // namespace

int CurrentGpu() { return VisibleGpus().at(current_ordinal); }

void UseGpu(int gpu) {
  current_ordinal = static_cast<int>(std::ranges::find(VisibleGpus(), gpu) - VisibleGpus().begin());
}

cudaError_t Report(cudaError_t error) { return last_error = error; }

void Configure(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
}

void Launch(const char* name, LaunchBounds bounds, std::function<void()> body) {
  static const bool reverse = IsSet("reverse");
  if (!CanLaunch(configuration, bounds)) {
    Report(cudaErrorInvalidConfiguration);
    return;
  }
  if (!run_kernels) return;
  Enqueue(configuration.stream, [kernel = Kernel{name, configuration.grid, configuration.block,
                                                 std::move(body), reverse}] { RunGrid(kernel); });
}

}  // namespace eagerpipe::emulator

using namespace eagerpipe::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = NumberOr("driver", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  HardwareQueues();  // a driver reads its environment once, on the first call
  *count = static_cast<int>(VisibleGpus().size());
  return *count > 0 ? cudaSuccess : Report(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = current_ordinal;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (CheckOrdinal(ordinal) != cudaSuccess) return last_error;
  current_ordinal = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  if (CheckOrdinal(ordinal) != cudaSuccess) return last_error;
  *properties = {.name = "Emulated GPU", .major = 9, .minor = 0};
  properties->uuid.bytes[0] = static_cast<char>(VisibleGpus()[ordinal]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  Require(attribute == cudaDevAttrMultiProcessorCount || attribute == cudaDevAttrMpsEnabled,
          "the emulator knows the attribute");
  *value = attribute == cudaDevAttrMultiProcessorCount ? 132 : 0;
  return CheckOrdinal(ordinal);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
