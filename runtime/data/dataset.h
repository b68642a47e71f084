#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/data/batch.h"
#include "runtime/data/blend.h"
#include "runtime/data/data_paths.h"
#include "runtime/data/file_samples.h"
#include "runtime/data/split.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {

struct DataOptions {
  std::vector<DataSource> sources;  // none for random tokens
  DataFormat format = DataFormat::kAuto;
  int seq = 0, vocabulary = 0;
  bool shuffle = true;
  uint64_t seed = 0;
  std::optional<Split> split;
  bool for_validation = false;
  bool whole_sources = false;              // validation takes every sample of a blend, whatever its weights
  std::optional<bool> separate_documents;  // by default, if there is chat data
  int64_t random_samples = 0;              // the epoch of random tokens
};

// A hash of small data, and that which the tokeniser recorded of larger data.
inline constexpr std::array kWholeContentKeys = {"tokens-and-masks", "tokeniser-hash"};

// An endless sequence of samples. Each source goes through its samples pass after pass, every one once in a
// pass. What stands at a position depends on the files and the options alone.
class Dataset {
 public:
  // Also checks the ids at the start of each file, which catches another model's tokens at once.
  static absl::StatusOr<Dataset> Open(const DataOptions& options);

  const std::vector<TokenFile>& files() const { return files_; }

  // As many as all sources hold. A blend for validation ends before any of its sources would repeat, unless
  // it takes `whole_sources`.
  int64_t samples_per_epoch() const { return samples_per_epoch_; }

  // Whether `Batch::Positions` restart at each document, so that attention must keep them apart.
  bool separates_documents() const { return separates_documents_; }

  // Fills `batch` with the samples from `position` on.
  absl::Status Fill(int64_t position, Batch& batch) const;

  // As `Fill`, but samples past the epoch's end have no targets.
  absl::Status FillWithoutRepeats(int64_t position, Batch& batch) const;

  // For validation, and `FillWithoutRepeats`. Each source alone, with an epoch of its part of this one's
  // first `samples`.
  std::vector<Dataset> BySource(int64_t samples) const;

  // The first source's, as it was typed.
  std::string name() const { return sources_.empty() ? "random tokens" : options_.sources[0].name; }

  // `key=value` words, equal when positions mean the same data. Paths and dates play no part. "content" is
  // sampled, in constant time; the keys of `kWholeContentKeys` cover all of it, and may be absent.
  const std::string& Fingerprint() const { return fingerprint_; }

  // For the start-up table, without the label or a last newline. Further lines are indented to fit under it.
  std::string Describe() const;

 private:
  struct Source {
    std::vector<FileSamples> parts;
    std::vector<int64_t> first_sample = {0};  // of each part, then the total

    int64_t size() const { return first_sample.back(); }
  };

  absl::Status AddSource(const DataSource& source, int64_t tokens_to_check);
  absl::Status WhyEmpty(const DataSource& source) const;
  int64_t CountEpoch() const;
  int64_t SamplesOf(int source, int64_t positions) const;
  std::string TakeFingerprint() const;
  absl::Status FillUpTo(int64_t end, int64_t position, Batch& batch) const;
  absl::Status Read(int64_t position, const Sample& out) const;

  DataOptions options_;
  std::vector<TokenFile> files_;
  std::vector<Source> sources_;
  Blend blend_;
  std::string fingerprint_;
  int64_t samples_per_epoch_ = 0;
  bool separates_documents_ = false;
};

}  // namespace eagerpipe
