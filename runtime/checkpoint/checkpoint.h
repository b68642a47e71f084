#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/host_copy.h"

namespace eagerpipe {

// One finished checkpoint, open for reading. A tensor is checked as it is read, so a rank reads only its own.
// Damage is a DataLoss error that names the file.
class Checkpoint {
 public:
  // Checks the manifest, the model's files, and every safetensors file's header and size.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  const HfFiles& hf_files() const { return hf_files_; }

  // Whether it is of an FP8 run that had worked out its scales.
  bool HasScales() const;

  // After an error, `to` holds garbage.
  absl::Status Upload(const std::string& name, Tensor to, HostCopier& copier) const;

  absl::StatusOr<std::vector<float>> Read(const std::string& name, int64_t rows, int64_t cols) const;

 private:
  struct Entry {
    std::string title;
    std::shared_ptr<std::ifstream> file;  // kept open, so that a live run may remove it meanwhile
    int64_t offset = 0;
    std::vector<int64_t> shape;
    std::string checksum;
  };
  using ReadNext = std::function<void(std::span<float>)>;

  absl::Status AddModelFile(const std::string& name, const std::string& checksum);
  absl::Status AddStateFile(const std::string& name, const std::string& header_checksum);
  absl::Status ReadChecked(const std::string& name, int64_t rows, int64_t cols,
                           const std::function<void(const ReadNext&)>& take_all) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  HfFiles hf_files_;
  std::map<std::string, Entry> tensors_;
};

}  // namespace eagerpipe
