#include "runtime/data/dataset.h"

#include <algorithm>

#include "kernels/device/status.h"
#include "runtime/data/permutation.h"

namespace eagerpipe {

absl::StatusOr<Dataset> Dataset::Open(const DataOptions& options) {
  constexpr int64_t kTokensCheckedAtOnce = 1 << 22;
  Dataset dataset;
  dataset.options_ = options;
  for (const std::string& path : options.paths) {
    EP_ASSIGN_OR_RETURN(TokenFile file, TokenFile::Open(path, options.format));
    if (file.size() <= options.seq) {
      return Invalid("%s has %d tokens, but one sample of --seq-length %d needs %d", file.path(), file.size(),
                     options.seq, options.seq + 1);
    }
    std::vector<int32_t> start(
        std::min(file.size(), CeilDiv(kTokensCheckedAtOnce, std::ssize(options.paths))));
    EP_RETURN_IF_ERROR(file.Read(0, start, options.vocabulary));
    dataset.first_sample_.push_back(dataset.first_sample_.back() + (file.size() - 1) / options.seq);
    dataset.files_.push_back(std::move(file));
  }
  return dataset;
}

absl::Status Dataset::Read(int64_t position, std::span<int32_t> window) const {
  if (files_.empty()) {
    const uint64_t seed = RandomBits(options_.seed, position);
    for (size_t i = 0; i < window.size(); ++i)
      window[i] = static_cast<int32_t>(RandomBits(seed, i) % options_.vocabulary);
    return absl::OkStatus();
  }
  const int64_t count = samples_per_epoch();
  int64_t sample = position % count;
  if (options_.shuffle)
    sample = static_cast<int64_t>(Permute(sample, count, RandomBits(options_.seed, position / count)));
  const auto file = std::ranges::upper_bound(first_sample_, sample) - first_sample_.begin() - 1;
  return files_[file].Read((sample - first_sample_[file]) * options_.seq, window, options_.vocabulary);
}

absl::Status Dataset::Fill(int64_t position, Batch& batch) const {
  std::vector<int32_t> window(options_.seq + 1);
  for (int64_t sample = 0; sample < batch.samples(); ++sample) {
    EP_RETURN_IF_ERROR(Read(position + sample, window));
    std::copy(window.begin(), window.end() - 1, batch.Tokens(sample).begin());
    std::copy(window.begin() + 1, window.end(), batch.Targets(sample).begin());
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
