#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/statusor.h"

namespace eagerpipe {

inline constexpr int64_t kMaxTextFileBytes = 100'000'000;

// From errno. It is an Unavailable error if the file may well be whole, as when descriptors have run out.
absl::Status CannotRead(const std::filesystem::path& path);

// The whole file. Errors name it.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// The text must hold one JSON object, in which no object repeats a key.
absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view text);
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

// Numbers keep full precision, and bytes that are not UTF-8 are replaced. `indent` -1 gives one line.
std::string JsonText(const nlohmann::ordered_json& json, int indent);

// The same on one line, without its end.
std::string JsonLine(const nlohmann::ordered_json& json);

}  // namespace eagerpipe
