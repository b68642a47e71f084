#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/layers/config.h"
#include "runtime/base/mapped_file.h"
#include "runtime/checkpoint/base_model.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/engine/learning_rate.h"

namespace eagerpipe {

inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kPassedThroughFile = "passed-through.safetensors";
inline constexpr const char* kModelFolder = "model";

using TextByName = std::map<std::string, std::string>;

// How far a run has come.
struct Progress {
  int64_t step = 0;
  int64_t samples = 0;  // the position in the data
  int64_t updates = 0;  // steps that were not skipped
  int64_t tokens = 0;   // in all steps, whatever their data
};

// How a run began. The first three are empty unless that was from another folder's checkpoint.
struct Origin {
  std::string path;  // --load, made canonical
  std::string run;
  int64_t step = 0;
  bool finetune = false, reset_data = false;
};

// Each start of a run has a random name. By name, the last of its steps that led to a checkpoint, so that two
// copies of a folder that went separate ways can be told apart.
using Launches = std::map<std::string, int64_t>;

// What a checkpoint says of itself. Checksums are XXH3-64 in hexadecimal.
struct Manifest {
  int64_t version = 0;  // of the format that it was read from
  std::string run;      // a random name that lasts while the run continues in one folder
  Origin origin;
  Launches launches;
  Progress progress;
  std::optional<LearningRate> rate;  // absent before version 3
  std::string precision;             // of the last step that these weights took; empty if there was none
  ModelConfig model;
  std::optional<BaseModel> base;  // if some of `model` is frozen
  int first_vocabulary = 0;       // before any tokens were added
  std::string data;               // Dataset::Fingerprint
  TextByName settings;            // by flag
  std::string records;            // the run's output folder
  TextByName source_dtypes;
  TextByName model_files;     // the checksum of each file in kModelFolder
  TextByName passed_through;  // the checksum of each tensor in kPassedThroughFile, if there are any
  TextByName headers;         // by safetensors file, the checksum of all before its data
  TextByName tensors;         // the checksum of each tensor's bytes
};

// From `key=value` words, such as a fingerprint.
TextByName KeysAndValues(const std::string& words);

std::string ChecksumText(uint64_t hash);
std::string Checksum(Bytes bytes);
// Of its type, its shape and its bytes.
std::string StoredChecksum(const StoredTensor& tensor);

std::string ManifestText(const Manifest& manifest);

// Damage is a DataLoss error. A version that this release does not know is another kind.
absl::StatusOr<Manifest> ParseManifest(const std::string& text);

// A manifest is one line with the checksum of `rest`, then `rest`: the other keys and the closing brace.
std::string SealManifest(const std::string& rest);

}  // namespace eagerpipe
