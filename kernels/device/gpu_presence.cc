#include <glob.h>

#include <cstdlib>
#include <string>

#include "kernels/device/gpu.h"

namespace eagerpipe {

bool NvidiaGpuIsPresent() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (visible[0] == '\0' || visible[0] == '-')) return false;
  glob_t nodes;
  const bool present = glob("/dev/nvidia[0-9]*", 0, nullptr, &nodes) == 0;
  globfree(&nodes);
  return present;
}

}  // namespace eagerpipe
