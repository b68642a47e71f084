#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/config.h"
#include "runtime/data/mapped_file.h"

namespace eagerpipe {

inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kModelFolder = "model";

using TextByName = std::map<std::string, std::string>;

// How far a run has come.
struct Progress {
  int64_t step = 0;
  int64_t samples = 0;  // the position in the data
  int64_t updates = 0;  // steps that were not skipped
};

// What a checkpoint says of itself. Checksums are XXH3-64 in hexadecimal.
struct Manifest {
  std::string run;  // a random name that lasts while the run continues in one folder
  Progress progress;
  ModelConfig model;
  std::string data;     // Dataset::Fingerprint
  TextByName settings;  // by flag
  std::string records;  // the run's output folder
  TextByName source_dtypes;
  TextByName model_files;  // the checksum of each file in kModelFolder
  TextByName headers;      // by safetensors file, the checksum of all before its data
  TextByName tensors;      // the checksum of each tensor's bytes
};

std::string ChecksumText(uint64_t hash);
std::string Checksum(Bytes bytes);

std::string ManifestText(const Manifest& manifest);

// Damage is a DataLoss error. A version that this release does not know is another kind.
absl::StatusOr<Manifest> ParseManifest(const std::string& text);

// A manifest is one line with the checksum of `rest`, then `rest`: the other keys and the closing brace.
std::string SealManifest(const std::string& rest);

}  // namespace eagerpipe
