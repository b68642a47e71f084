#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/data/batch.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {

struct DataOptions {
  std::vector<std::string> paths;  // none for random tokens
  DataFormat format = DataFormat::kAuto;
  int seq = 0, vocabulary = 0;
  bool shuffle = true;
  uint64_t seed = 0;
};

// An endless sequence of samples. Sample i of a file is its tokens i x seq to i x seq + seq; each epoch takes
// every sample once. What stands at a position depends on the files and the seed alone.
class Dataset {
 public:
  // Also checks the ids at the start of each file, which catches another model's tokens at once.
  static absl::StatusOr<Dataset> Open(const DataOptions& options);

  const std::vector<TokenFile>& files() const { return files_; }

  // Zero for random tokens.
  int64_t samples_per_epoch() const { return first_sample_.back(); }

  // Fills `batch` with the samples from `position` on.
  absl::Status Fill(int64_t position, Batch& batch) const;

 private:
  // `window` gets seq + 1 tokens.
  absl::Status Read(int64_t position, std::span<int32_t> window) const;

  DataOptions options_;
  std::vector<TokenFile> files_;
  std::vector<int64_t> first_sample_ = {0};  // of each file, then the total
};

}  // namespace eagerpipe
