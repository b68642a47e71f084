#include "runtime/base/json_file.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>
#include <vector>

#include "runtime/base/status.h"

namespace eagerpipe {

absl::Status CannotRead(const std::filesystem::path& path) {
  const int error = errno;
  const bool is_missing = error == ENOENT || error == ENOTDIR || error == EISDIR;
  return {is_missing ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kUnavailable,
          absl::StrFormat("cannot read %s: %s", path.string(), std::strerror(error))};
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text, chunk(1 << 16, '\0');
  while (file.read(chunk.data(), std::ssize(chunk)).gcount() > 0) {
    text.append(chunk, 0, file.gcount());
    if (std::ssize(text) > kMaxTextFileBytes) {
      return Invalid("%s is larger than the limit of %d bytes", path.string(), kMaxTextFileBytes);
    }
  }
  if (!file.eof()) return CannotRead(path);
  return text;
}

absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view text) {
  using Json = nlohmann::json;
  constexpr int kMaxDepth = 32;
  std::vector<std::set<std::string>> keys;  // of each open object
  const auto check = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > kMaxDepth) throw std::invalid_argument(absl::StrCat("it nests deeper than ", kMaxDepth));
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second) {
      throw std::invalid_argument("the key " + value.dump() + " appears twice");
    }
    return event != Json::parse_event_t::object_end && event != Json::parse_event_t::value;
  };
  try {
    // The check keeps nothing. With a callback, the end of an object scans all that its parent has kept, and
    // a checkpoint of experts has tens of thousands.
    std::ignore = Json::parse(text.begin(), text.end(), check);
    Json parsed = Json::parse(text.begin(), text.end());
    if (!parsed.is_object()) return Invalid("expected a JSON object, not %s", parsed.type_name());
    return parsed;
  } catch (const std::exception& error) {
    return Invalid("not valid JSON in UTF-8: %s", error.what());
  }
}

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path) {
  EP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<nlohmann::json> parsed = ParseJsonObject(text);
  if (!parsed.ok()) return WithContext(path.string(), parsed.status());
  return parsed;
}

std::string JsonText(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

std::string JsonLine(const nlohmann::ordered_json& json) {
  std::string text = JsonText(json, -1);
  text.pop_back();
  return text;
}

}  // namespace eagerpipe
