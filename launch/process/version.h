#pragma once

#include <string>

namespace eagerpipe {

// As in "eagerpipe 0.1.0 (build 5e2f...)", with the linker's hash of the program or the library. Installing
// and stripping keep that; other sources, options or back ends change it.
std::string BuildName();

// What --version prints.
std::string VersionText();

// Lines on the CUDA back end and its libraries. They need no driver.
std::string GpuVersionText();

}  // namespace eagerpipe
