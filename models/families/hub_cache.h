#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace eagerpipe {

// The models that huggingface_hub has downloaded. Nothing here uses the network.

// Whether `name` has the form org/name.
bool IsHubName(const std::string& name);

// Where huggingface_hub keeps them, by the same environment variables.
std::filesystem::path HubCacheFolder();

// The snapshot of the model's main branch, which holds only the files that were asked for.
std::optional<std::filesystem::path> FindSnapshot(const std::string& hub_name);

// The end of an error message: the command that fetches the model.
std::string HowToDownload(const std::string& hub_name);

}  // namespace eagerpipe
