#include "runtime/checkpoint/manifest.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "models/families/hf_config.h"
#include "models/layers/tuning.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {
namespace {

constexpr int64_t kManifestVersion = 4;  // version 1 is 2 without regions of tensors

constexpr std::array kDecayStyleNames = {"constant", "linear", "cosine"};

// A count of 2^42, times the longest sequence, still fits 63 bits.
int64_t CountAt(const nlohmann::json& json, const std::string& key, int bits = 42) {
  const nlohmann::json& value = json.at(key);
  if (value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{1} << bits) return value.get<int64_t>();
  throw std::out_of_range(absl::StrCat(key, " is not a whole number from 0 to 2^", bits));
}

TextByName FilesAt(const nlohmann::json& json, const char* key) {
  auto files = json.at(key).get<TextByName>();
  for (const auto& [name, checksum] : files) {
    for (const absl::string_view part : absl::StrSplit(name, '/')) {
      if (part.empty() || part[0] == '.' || part.find('\0') != absl::string_view::npos)
        throw std::out_of_range("'" + name + "' is not a file inside the checkpoint");
    }
  }
  return files;
}

nlohmann::ordered_json RateJson(const LearningRate& rate) {
  return {{"peak", rate.peak},
          {"minimum", rate.minimum},
          {"style", kDecayStyleNames[static_cast<int>(rate.style)]},
          {"warmup_steps", rate.warmup_steps},
          {"decay_start", rate.decay_start},
          {"decay_end", rate.decay_end},
          {"decayed_at_start", rate.decayed_at_start}};
}

LearningRate ReadRate(const nlohmann::json& json) {
  const auto* style = std::ranges::find(kDecayStyleNames, json.at("style").get<std::string>());
  if (style == kDecayStyleNames.end()) throw std::out_of_range("the rate's style is not known");
  return {json.at("peak").get<double>(),
          json.at("minimum").get<double>(),
          static_cast<DecayStyle>(style - kDecayStyleNames.begin()),
          CountAt(json, "warmup_steps"),
          CountAt(json, "decay_start"),
          CountAt(json, "decay_end"),
          json.at("decayed_at_start").get<double>()};
}

void WriteTuning(const Tuning& tuning, const BaseModel& base, nlohmann::ordered_json& json) {
  json["tuning"] = {{"lora_rank", tuning.lora_rank},
                    {"lora_alpha", tuning.lora_alpha},
                    {"rank_stabilized", tuning.rank_stabilized},
                    {"lora_targets", tuning.lora_targets},
                    {"frozen", tuning.frozen}};
  json["base"] = {{"name", base.name},
                  {"folder", base.folder},
                  {"seed", base.seed},
                  {"vocabulary", base.vocabulary},
                  {"fingerprint", base.fingerprint}};
}

absl::Status ReadTuning(const nlohmann::json& json, Manifest& manifest) {
  const nlohmann::json &tuning = json.at("tuning"), &base = json.at("base");
  manifest.base = {base.at("name").get<std::string>(), base.at("folder").get<std::string>(),
                   base.at("seed").get<uint64_t>(), static_cast<int>(CountAt(base, "vocabulary", 24)),
                   base.at("fingerprint").get<std::string>()};
  EP_ASSIGN_OR_RETURN(
      manifest.model,
      Tuned(manifest.model, {static_cast<int>(CountAt(tuning, "lora_rank", 10)),
                             tuning.at("lora_alpha").get<double>(), tuning.at("rank_stabilized").get<bool>(),
                             tuning.at("lora_targets").get<std::vector<std::string>>(),
                             tuning.at("frozen").get<std::vector<std::string>>()}));
  return absl::OkStatus();
}

void ReadKeysOfVersion3(const nlohmann::json& json, Manifest& manifest) {
  const nlohmann::json& origin = json.at("origin");
  manifest.origin = {origin.at("path").get<std::string>(), origin.at("run").get<std::string>(),
                     CountAt(origin, "step"), origin.at("finetune").get<bool>(),
                     origin.at("reset_data").get<bool>()};
  json.at("launches").get_to(manifest.launches);
  manifest.progress.tokens = CountAt(json, "tokens", 62);
  if (!json.at("rate").is_null()) manifest.rate = ReadRate(json["rate"]);
  json.at("precision").get_to(manifest.precision);
  manifest.first_vocabulary = static_cast<int>(CountAt(json, "first_vocabulary", 24));
}

// Works out what version 3 adds. A run that left its precision to the device counts as FP32, which loses
// nothing.
void MigrateFromVersion2(Manifest& manifest) {
  TextByName flags = manifest.settings;
  manifest.origin.finetune = flags["--finetune"] == "true";
  manifest.settings.erase("--finetune");
  manifest.launches = {{manifest.run, manifest.progress.step}};
  if (int seq = 0; absl::SimpleAtoi(KeysAndValues(manifest.data)["seq"], &seq))
    manifest.progress.tokens = manifest.progress.samples * std::clamp(seq, 0, 1 << 20);
  flags.try_emplace("--precision", flags["--device"] == "cuda" ? "bf16" : "fp32");
  if (manifest.progress.step > 0) manifest.precision = flags["--precision"];
  manifest.first_vocabulary = manifest.model.vocabulary;
}

// Throws if a key is missing or of another type.
absl::StatusOr<Manifest> ReadManifestKeys(const nlohmann::json& json) {
  const int64_t version = CountAt(json, "version");
  if (version < 1 || version > kManifestVersion) {
    return absl::UnimplementedError(absl::StrFormat(
        "it has format version %d, and this release reads up to version %d; use a newer eagerpipe", version,
        kManifestVersion));
  }
  Manifest manifest{.version = version};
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
  if (version >= 4) json.at("passed_through").get_to(manifest.passed_through);
  if (version >= 3) {
    ReadKeysOfVersion3(json, manifest);
  } else {
    MigrateFromVersion2(manifest);
  }
  if (json.contains("tuning")) EP_RETURN_IF_ERROR(ReadTuning(json, manifest));
  return manifest;
}

}  // namespace

TextByName KeysAndValues(const std::string& words) {
  TextByName values;
  for (const absl::string_view word : absl::StrSplit(words, ' ', absl::SkipEmpty()))
    values.insert(std::pair<std::string, std::string>(absl::StrSplit(word, absl::MaxSplits('=', 1))));
  return values;
}

std::string ChecksumText(uint64_t hash) { return absl::StrFormat("%016x", hash); }

std::string Checksum(Bytes bytes) { return ChecksumText(XXH3_64bits(bytes.data(), bytes.size())); }

std::string StoredChecksum(const StoredTensor& tensor) {
  const std::string heading = absl::StrCat(tensor.dtype, " ", absl::StrJoin(tensor.shape, ","));
  return ChecksumText(XXH3_64bits_withSeed(tensor.data.data(), tensor.data.size(),
                                           XXH3_64bits(heading.data(), heading.size())));
}

std::string SealManifest(const std::string& rest) {
  return absl::StrCat(R"({"checksum": ")", Checksum(std::as_bytes(std::span(rest))), "\",\n", rest);
}

std::string ManifestText(const Manifest& manifest) {
  const Origin& origin = manifest.origin;
  nlohmann::ordered_json json = {{"version", kManifestVersion},
                                 {"run", manifest.run},
                                 {"origin",
                                  {{"path", origin.path},
                                   {"run", origin.run},
                                   {"step", origin.step},
                                   {"finetune", origin.finetune},
                                   {"reset_data", origin.reset_data}}},
                                 {"launches", manifest.launches},
                                 {"step", manifest.progress.step},
                                 {"samples", manifest.progress.samples},
                                 {"updates", manifest.progress.updates},
                                 {"tokens", manifest.progress.tokens},
                                 {"rate", manifest.rate ? RateJson(*manifest.rate) : nullptr},
                                 {"precision", manifest.precision},
                                 {"model", HfConfigOf(manifest.model)},
                                 {"first_vocabulary", manifest.first_vocabulary},
                                 {"data", manifest.data},
                                 {"settings", manifest.settings},
                                 {"records", manifest.records},
                                 {"source_dtypes", manifest.source_dtypes},
                                 {"model_files", manifest.model_files},
                                 {"passed_through", manifest.passed_through},
                                 {"headers", manifest.headers},
                                 {"tensors", manifest.tensors}};
  if (manifest.base) WriteTuning(manifest.model.tuning, *manifest.base, json);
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
