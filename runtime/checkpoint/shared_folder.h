#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "comm/peers.h"

namespace eagerpipe {

// Collective: the same random name on every rank.
std::string NewSharedName(Peers& peers);

// Collective. Makes the folder, and proves that all ranks can write to it and mean the same one.
absl::Status CheckSharedFolder(const std::filesystem::path& path, Peers& peers);

}  // namespace eagerpipe
