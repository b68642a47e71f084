#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/engine/host_copy.h"
#include "runtime/engine/state_tensor.h"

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

  // Whether it is of an FP8 run that had worked out its scales, with the same data- and tensor-parallel
  // sizes.
  bool HasScales(const Grid& grid) const;

  // These put a region together from whichever were saved. After an error, `part` holds garbage. It may be
  // of a larger vocabulary; see new_rows.h.
  absl::Status Upload(const StateTensor& part, HostCopier& copier) const;
  absl::StatusOr<std::vector<float>> ReadWeight(const ParameterSpec& spec) const;

 private:
  struct Entry {
    std::string title;
    std::shared_ptr<std::ifstream> file;  // kept open, so that a live run may remove it meanwhile
    int64_t offset = 0;
    std::vector<int64_t> shape;
    std::string checksum;
    std::optional<Region> region;  // unless it is the whole tensor
  };
  using Source = std::pair<const Entry*, Region>;
  using ReadNext = std::function<void(std::span<float>)>;

  absl::Status AddModelFile(const std::string& name, const std::string& checksum);
  absl::Status AddPassedThrough();
  absl::Status MigrateWindows();
  absl::Status AddStateFile(const std::string& name, const std::string& header_checksum);
  absl::Status UploadGrown(const StateTensor& part, HostCopier& copier) const;
  absl::StatusOr<std::vector<Source>> SourcesOf(const StateTensor& part) const;
  absl::StatusOr<std::vector<float>> Assemble(const StateTensor& part) const;
  static absl::Status ReadChecked(const Entry& entry, const std::function<void(const ReadNext&)>& take_all);

  std::filesystem::path folder_;
  Manifest manifest_;
  HfFiles hf_files_;
  std::multimap<std::string, Entry> tensors_;
};

}  // namespace eagerpipe
