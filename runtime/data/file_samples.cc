#include "runtime/data/file_samples.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime/base/status.h"
#include "runtime/data/batch.h"

namespace eagerpipe {
namespace {

// The document runs to the sample's end, padding included, unless another is started.
void StartDocument(const Sample& sample, int64_t at) {
  std::iota(sample.positions.begin() + at, sample.positions.end(), 0);
}

}  // namespace

int64_t FileSamples::CountUnits(const TokenFile& file, int seq) {
  return file.is_chat() ? file.documents() : std::max<int64_t>(file.size() - 1, 0) / seq;
}

absl::StatusOr<FileSamples> FileSamples::Create(const TokenFile& file, Range units, int seq) {
  FileSamples samples;
  samples.file_ = file;
  samples.units_ = units;
  if (!file.is_chat()) return samples;
  std::vector<int64_t> places;
  for (int64_t conversation = units.begin; conversation < units.end; ++conversation) {
    EP_ASSIGN_OR_RETURN(const Range tokens, file.Document(conversation));
    places.push_back(std::max<int64_t>(tokens.size() - 1, 0));
  }
  samples.packing_.emplace(places, seq);
  return samples;
}

absl::Status FileSamples::ReadRun(Range tokens, int64_t at, int vocabulary, const Sample& out) const {
  const int64_t places = tokens.size() - 1;
  EP_RETURN_IF_ERROR(file_.Read(tokens.begin, out.tokens.subspan(at, places), vocabulary));
  EP_RETURN_IF_ERROR(file_.Read(tokens.begin + 1, out.targets.subspan(at, places), vocabulary));
  for (int64_t i = 0; i < places; ++i) {
    if (!file_.IsTarget(tokens.begin + 1 + i)) out.targets[at + i] = kMaskedTarget;
  }
  return absl::OkStatus();
}

absl::Status FileSamples::Read(int64_t sample, int vocabulary, bool separate_documents,
                               const Sample& out) const {
  if (packing_) {
    int64_t at = 0;
    for (const int64_t item : packing_->Items(sample)) {
      EP_ASSIGN_OR_RETURN(const Range tokens, file_.Document(units_.begin + item));
      if (tokens.size() < 1 || at + tokens.size() - 1 > std::ssize(out.tokens))
        return Invalid("the index of %s has changed during the run; put it back", file_.path());
      EP_RETURN_IF_ERROR(ReadRun(tokens, at, vocabulary, out));
      if (separate_documents) StartDocument(out, at);
      at += tokens.size() - 1;
    }
    return absl::OkStatus();
  }
  const int64_t seq = std::ssize(out.tokens), first = (units_.begin + sample) * seq;
  if (separate_documents && file_.format() == DataFormat::kMegatron) {
    EP_ASSIGN_OR_RETURN(const std::vector<int64_t> starts, file_.DocumentStartsInside({first, first + seq}));
    for (const int64_t start : starts) StartDocument(out, start - first);
  }
  return ReadRun({first, first + seq + 1}, 0, vocabulary, out);
}

}  // namespace eagerpipe
