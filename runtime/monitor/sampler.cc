#include "runtime/monitor/sampler.h"

#include <algorithm>
#include <cstring>

namespace eagerpipe::monitor {
namespace {

bool HasHistogram(Kind kind) { return kind == Kind::kUpdate || kind == Kind::kRatio; }

}  // namespace

void Sampler::BeginStep(const Selection* asked, const Selection* traced) {
  asked_ = asked;
  traced_ = traced;
  taken_.clear();
  queue_.BeginStep(config().zero_below);
}

bool Sampler::IsAskedFor(Kind kind, int subject, const Members& holders) const {
  return subject != kNone && asked_ != nullptr && asked_->Has(kind, subject) && asked_->HasAnyOf(holders);
}

void Sampler::Offer(Key key, const Members& holders, const SummaryTask& task) {
  if (key.subject == kNone) return;
  const bool is_asked_for = IsAskedFor(key.kind, key.subject, holders);
  if (!is_asked_for && (traced_ == nullptr || !traced_->Has(key.kind, key.subject))) return;
  key.rank = holders.first;
  taken_.emplace_back(Reading{key, task.x.dtype, is_asked_for}, queue_.Add(task, HasHistogram(key.kind)));
}

void Sampler::Offer(Key key, const Members& holders, const ParameterView& view) {
  for (const int part : catalogue_.PartsOf(view.parameter.index)) {
    key.subject = part;
    for (const LocalRegion& local : view.regions) {
      const Region both = Overlap(local.region, catalogue_.subjects()[part].region);
      if (both.size() == 0) continue;
      const auto rows_of = [&](Tensor all) {
        return all.empty() ? all : local.In(all).Rows(both.first_row - local.region.first_row, both.rows);
      };
      Offer(key, holders, SummaryTask{rows_of(view.x), rows_of(view.y), view.formula});
    }
  }
}

StepReadings Sampler::Results() const {
  StepReadings results;
  for (const auto& [reading, place] : taken_) {
    std::memcpy(&results.summaries.emplace_back(reading).summary, queue_.At(place), sizeof(Summary));
    if (!HasHistogram(reading.key.kind)) continue;
    std::copy_n(queue_.At(place + kSummaryValues), kSummaryBins,
                results.histograms.emplace_back(BinnedReading{reading.key}).bins.begin());
  }
  return results;
}

}  // namespace eagerpipe::monitor
