#include "launch/process/version.h"

namespace eagerpipe {

std::string GpuVersionText() { return "CUDA back end: not built\n"; }

}  // namespace eagerpipe
