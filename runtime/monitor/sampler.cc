#include "runtime/monitor/sampler.h"

#include <algorithm>
#include <cstring>

namespace eagerpipe::monitor {
namespace {

bool HasHistogram(Kind kind) { return kind == Kind::kUpdate || kind == Kind::kRatio; }

}  // namespace

// A layer's experts have hundreds of parts, and as many regions.
std::vector<LocalRegion> PiecesOf(const Region& part, std::span<const LocalRegion> regions) {
  auto local = std::ranges::partition_point(regions, [&](const LocalRegion& each) {
    return each.region.first_row + each.region.rows <= part.first_row;
  });
  std::vector<LocalRegion> pieces;
  for (; local != regions.end() && local->region.first_row < part.first_row + part.rows; ++local) {
    const Region both = Overlap(local->region, part);
    pieces.push_back({both, local->offset + local->region.IndexOf(both.first_row, both.first_col)});
  }
  return pieces;
}

void Sampler::BeginStep(const Selection* asked, const Selection* traced) {
  asked_ = asked;
  traced_ = traced;
  taken_.clear();
  queue_.BeginStep(config().zero_below);
}

bool Sampler::IsAskedFor(Kind kind, int subject, const Members& holders) const {
  return subject != kNone && asked_ != nullptr && asked_->Has(kind, subject) && asked_->HasAnyOf(holders);
}

bool Sampler::IsWanted(const Key& key, const Members& holders) const {
  return IsAskedFor(key.kind, key.subject, holders) ||
         (key.subject != kNone && traced_ != nullptr && traced_->Has(key.kind, key.subject));
}

void Sampler::Offer(Key key, const Members& holders, const SummaryTask& task, const Extra& extra) {
  if (!IsWanted(key, holders)) return;
  key.rank = holders.first;
  taken_.push_back({{.key = key,
                     .dtype = task.x.dtype,
                     .is_asked_for = IsAskedFor(key.kind, key.subject, holders),
                     .extra = extra.value},
                    queue_.Add(task, HasHistogram(key.kind)),
                    extra.terms.empty() ? kNone : queue_.Add({extra.terms}, /*with_bins=*/false)});
}

void Sampler::Offer(Key key, const Members& holders, const ParameterView& view) {
  for (const int part : catalogue_.PartsOf(view.parameter.index)) {
    key.subject = part;
    if (!IsWanted(key, holders)) continue;
    for (const LocalRegion& piece : PiecesOf(catalogue_.subjects()[part].region, view.regions))
      Offer(key, holders,
            SummaryTask{piece.In(view.x), view.y.empty() ? view.y : piece.In(view.y), view.formula});
  }
}

StepReadings Sampler::Results() const {
  const auto summary_at = [&](int64_t place) {
    Summary summary;
    std::memcpy(&summary, queue_.At(place), sizeof(Summary));
    return summary;
  };
  StepReadings results;
  for (const auto& [reading, place, place_of_terms] : taken_) {
    results.summaries.emplace_back(reading).summary = summary_at(place);
    if (place_of_terms != kNone) results.summaries.back().extra += summary_at(place_of_terms).sum;
    if (!HasHistogram(reading.key.kind)) continue;
    std::copy_n(queue_.At(place + kSummaryValues), kSummaryBins,
                results.histograms.emplace_back(BinnedReading{reading.key}).bins.begin());
  }
  return results;
}

}  // namespace eagerpipe::monitor
