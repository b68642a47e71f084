#include "runtime/checkpoint/manifest.h"

#include <xxhash.h>

#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "models/hf_config.h"
#include "models/json_file.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {
namespace {

constexpr int64_t kManifestVersion = 2;  // version 1 is the same without blocks of tensors

int64_t CountAt(const nlohmann::json& json, const std::string& key) {
  constexpr uint64_t kLimit = uint64_t{1} << 42;  // times the longest sequence, it still fits 63 bits
  const nlohmann::json& value = json.at(key);
  if (value.is_number_unsigned() && value.get<uint64_t>() <= kLimit) return value.get<int64_t>();
  throw std::out_of_range(key + " is not a whole number from 0 to 2^42");
}

TextByName FilesAt(const nlohmann::json& json, const char* key) {
  auto files = json.at(key).get<TextByName>();
  for (const auto& [name, checksum] : files) {
    if (name.empty() || name[0] == '.' || name.find_first_of(std::string("/\0", 2)) != std::string::npos)
      throw std::out_of_range("'" + name + "' is not a file name");
  }
  return files;
}

// Throws if a key is missing or of another type.
absl::StatusOr<Manifest> ReadManifestKeys(const nlohmann::json& json) {
  if (const int64_t version = CountAt(json, "version"); version < 1 || version > kManifestVersion) {
    return absl::UnimplementedError(absl::StrFormat(
        "it has format version %d, and this release reads up to version %d; use a newer eagerpipe", version,
        kManifestVersion));
  }
  Manifest manifest;
  json.at("run").get_to(manifest.run);
  manifest.progress = {CountAt(json, "step"), CountAt(json, "samples"), CountAt(json, "updates")};
  EP_ASSIGN_OR_RETURN(manifest.model, ParseHfConfig(json.at("model").get<nlohmann::json::object_t>()));
  json.at("data").get_to(manifest.data);
  json.at("settings").get_to(manifest.settings);
  json.at("records").get_to(manifest.records);
  json.at("source_dtypes").get_to(manifest.source_dtypes);
  for (const auto& [name, dtype] : manifest.source_dtypes) {
    if (FloatBytes(dtype) == 0) throw std::out_of_range("'" + dtype + "' is not a float type");
  }
  manifest.model_files = FilesAt(json, "model_files");
  manifest.headers = FilesAt(json, "headers");
  json.at("tensors").get_to(manifest.tensors);
  return manifest;
}

}  // namespace

std::string ChecksumText(uint64_t hash) { return absl::StrFormat("%016x", hash); }

std::string Checksum(Bytes bytes) { return ChecksumText(XXH3_64bits(bytes.data(), bytes.size())); }

std::string SealManifest(const std::string& rest) {
  return absl::StrCat(R"({"checksum": ")", Checksum(std::as_bytes(std::span(rest))), "\",\n", rest);
}

std::string ManifestText(const Manifest& manifest) {
  const nlohmann::ordered_json json = {{"version", kManifestVersion},
                                       {"run", manifest.run},
                                       {"step", manifest.progress.step},
                                       {"samples", manifest.progress.samples},
                                       {"updates", manifest.progress.updates},
                                       {"model", HfConfigOf(manifest.model)},
                                       {"data", manifest.data},
                                       {"settings", manifest.settings},
                                       {"records", manifest.records},
                                       {"source_dtypes", manifest.source_dtypes},
                                       {"model_files", manifest.model_files},
                                       {"headers", manifest.headers},
                                       {"tensors", manifest.tensors}};
  const std::string text = json.dump(1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
  return SealManifest(text.substr(text.find('\n') + 1) + "\n");
}

absl::StatusOr<Manifest> ParseManifest(const std::string& text) {
  if (text != SealManifest(text.substr(text.find('\n') + 1)))
    return absl::DataLossError("it does not match its checksum");
  const absl::StatusOr<nlohmann::json> json = ParseJsonObject(text);
  if (!json.ok()) return absl::DataLossError(json.status().message());
  try {
    return ReadManifestKeys(*json);
  } catch (const std::exception& error) {
    return absl::DataLossError(error.what());
  }
}

}  // namespace eagerpipe
