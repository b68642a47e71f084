#include "runtime/data/dataset.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "runtime/base/status.h"
#include "runtime/data/permutation.h"
#include "runtime/data/shrink_guard.h"

namespace eagerpipe {

absl::StatusOr<Dataset> Dataset::Open(const DataOptions& options) {
  constexpr int64_t kTokensCheckedAtOnce = 1 << 22;
  Dataset dataset;
  dataset.options_ = options;
  std::vector<double> weights;
  for (const DataSource& source : options.sources) {
    EP_RETURN_IF_ERROR(dataset.AddSource(
        source, CeilDiv(kTokensCheckedAtOnce, std::ssize(options.sources) * std::ssize(source.paths))));
    weights.push_back(source.weight);
  }
  dataset.blend_ = Blend(weights);
  dataset.samples_per_epoch_ = weights.empty() ? options.random_samples : dataset.CountEpoch();
  dataset.separates_documents_ =
      options.separate_documents.value_or(std::ranges::any_of(dataset.files_, &TokenFile::is_chat));
  dataset.fingerprint_ = dataset.TakeFingerprint();
  return dataset;
}

absl::Status Dataset::AddSource(const DataSource& source, int64_t tokens_to_check) {
  Source& added = sources_.emplace_back();
  int64_t earlier_units = 0;
  for (const std::string& path : source.paths) {
    EP_ASSIGN_OR_RETURN(const TokenFile file, TokenFile::Open(path, options_.format));
    const int64_t units = FileSamples::CountUnits(file, options_.seq);
    if (units == 0) {
      return Invalid("%s has %d tokens, but one sample of --seq-length %d needs %d", path, file.size(),
                     options_.seq, options_.seq + 1);
    }
    std::vector<int32_t> start(std::min(file.size(), tokens_to_check));
    EP_RETURN_IF_ERROR(file.Read(0, start, options_.vocabulary));
    const Range part = options_.split ? options_.split->Part(options_.for_validation, earlier_units, units)
                                      : Range{0, units};
    EP_ASSIGN_OR_RETURN(FileSamples samples, FileSamples::Create(file, part, options_.seq));
    earlier_units += units;
    added.first_sample.push_back(added.size() + samples.size());
    added.parts.push_back(std::move(samples));
    files_.push_back(file);
  }
  return added.size() > 0 ? absl::OkStatus() : WhyEmpty(source);
}

absl::Status Dataset::WhyEmpty(const DataSource& source) const {
  const char* use = options_.for_validation ? "validation" : "training";
  int64_t units = 0;
  for (const FileSamples& part : sources_.back().parts) units += part.units().size();
  if (units == 0)
    return Invalid("--split leaves nothing of %s for %s; give that a larger share", source.name, use);
  return Invalid("all %d conversations of %s for %s are too long for --seq-length %d; raise it", units,
                 source.name, use, options_.seq);
}

int64_t Dataset::CountEpoch() const {
  int64_t epoch = 0;
  for (const Source& source : sources_) epoch += source.size();
  if (!options_.for_validation || options_.whole_sources) return epoch;
  for (int source = 0; source < std::ssize(sources_); ++source) {
    int64_t fits = 0;  // the most positions that this source can serve
    for (int64_t past = epoch + 1; past - fits > 1;) {
      const int64_t middle = std::midpoint(fits, past);
      (blend_.Taken(source, middle) <= sources_[source].size() ? fits : past) = middle;
    }
    epoch = fits;
  }
  return epoch;
}

// How many of the first `positions` are this source's. Whole sources follow each other.
int64_t Dataset::SamplesOf(int source, int64_t positions) const {
  if (!options_.whole_sources) return blend_.Taken(source, positions);
  for (int earlier = 0; earlier < source; ++earlier) positions -= sources_[earlier].size();
  return std::clamp<int64_t>(positions, 0, sources_[source].size());
}

std::vector<Dataset> Dataset::BySource(int64_t samples) const {
  samples = std::min(samples, samples_per_epoch_);
  std::vector<Dataset> all(std::max<size_t>(sources_.size(), 1));
  for (int source = 0; source < std::ssize(all); ++source) {
    Dataset& alone = all[source];
    alone.options_ = options_;
    alone.separates_documents_ = separates_documents_;
    alone.samples_per_epoch_ = sources_.empty() ? samples : SamplesOf(source, samples);
    if (sources_.empty()) continue;
    alone.options_.sources = {options_.sources[source]};
    alone.sources_ = {sources_[source]};
    alone.blend_ = Blend(std::vector{1.0});
  }
  return all;
}

absl::Status Dataset::Read(int64_t position, const Sample& out) const {
  if (sources_.empty()) {
    const uint64_t seed = RandomBits(options_.seed, position);
    for (size_t i = 0; i < out.tokens.size(); ++i) {
      out.tokens[i] = static_cast<int32_t>(RandomBits(seed, i) % options_.vocabulary);
      out.targets[i] = static_cast<int32_t>(RandomBits(seed, i + 1) % options_.vocabulary);
    }
    return absl::OkStatus();
  }
  const Blend::Pick pick = blend_.At(position);
  const Source& source = sources_[pick.source];
  int64_t sample = pick.index % source.size();
  if (options_.shuffle) {
    const uint64_t pass = pick.index / source.size();  // every pass of every source has its own order
    const uint64_t seed = RandomBits(options_.seed, pass * sources_.size() + pick.source);
    sample = static_cast<int64_t>(Permute(sample, source.size(), seed));
  }
  const auto part = std::ranges::upper_bound(source.first_sample, sample) - source.first_sample.begin() - 1;
  const FileSamples& samples = source.parts[part];
  const absl::Status read =
      samples.Read(sample - source.first_sample[part], options_.vocabulary, separates_documents_, out);
  EP_RETURN_IF_ERROR(samples.file().CheckUnchanged());
  return read;
}

absl::Status Dataset::FillUpTo(int64_t end, int64_t position, Batch& batch) const {
  const ShrinkGuard guard;
  for (int64_t i = 0; i < batch.samples(); ++i) {
    const Sample sample{batch.Tokens(i), batch.Targets(i), batch.Positions(i)};
    std::ranges::fill(sample.tokens, 0);
    std::ranges::fill(sample.targets, kPaddingTarget);
    std::iota(sample.positions.begin(), sample.positions.end(), 0);
    if (position + i < end) EP_RETURN_IF_ERROR(Read(position + i, sample));
  }
  return absl::OkStatus();
}

absl::Status Dataset::Fill(int64_t position, Batch& batch) const {
  return FillUpTo(std::numeric_limits<int64_t>::max(), position, batch);
}

absl::Status Dataset::FillWithoutRepeats(int64_t position, Batch& batch) const {
  return FillUpTo(samples_per_epoch_, position, batch);
}

}  // namespace eagerpipe
