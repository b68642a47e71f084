#include "runtime/monitor/curves.h"

#include <map>

#include "absl/strings/str_cat.h"

namespace eagerpipe::monitor {
namespace {

bool IsByRank(Kind kind) { return kind == Kind::kUnreducedGrad || kind == Kind::kExchanged; }

std::string TagOf(const Key& key, const Labels& labels) {
  return absl::StrCat(NamesOf(key.kind).file, "/", labels.SubjectOf(key).name,
                      key.kind == Kind::kExchanged ? "/" + OperationOf(key) : "",
                      IsByRank(key.kind) ? absl::StrCat("/rank", key.rank) : "");
}

}  // namespace

void AddCurves(EventFile& events, int64_t step, const StepReadings& readings, const Config& config,
               const Labels& labels) {
  std::map<Key, Reading> points;
  for (const Reading& reading : readings.summaries) {
    Key key = reading.key;
    key.micro_batch = kNone;
    if (!IsByRank(key.kind)) key.rank = 0;
    Reading& point = points[key];
    if (key.kind == Kind::kUnreducedGrad) point = {};  // it includes the earlier micro-batches
    point.Merge(reading);
  }
  for (const auto& [key, point] : points) {
    const std::string tag = TagOf(key, labels);
    for (const Statistic statistic : config.StatisticsOf(key.kind))
      events.AddScalar(absl::StrCat(tag, "/", NameOf(statistic)), step, ValueOf(statistic, point));
  }
  for (const auto& [key, bins] : readings.histograms)
    events.AddHistogram(TagOf(key, labels), step, {-1, 1, {bins.begin(), bins.end()}});
}

}  // namespace eagerpipe::monitor
