#include "runtime/monitor/reading.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace eagerpipe::monitor {
namespace {

template <typename Item, typename Join>
std::vector<Item> JoinEqualKeys(std::vector<Item> parts, Join join) {
  std::ranges::stable_sort(parts, {}, &Item::key);
  std::vector<Item> wholes;
  for (const Item& part : parts) {
    if (!wholes.empty() && wholes.back().key == part.key) {
      join(wholes.back(), part);
    } else {
      wholes.push_back(part);
    }
  }
  return wholes;
}

}  // namespace

KindNames NamesOf(Kind kind) {
  constexpr std::array<KindNames, kKinds> kNames = {{{"param_origin", "weight"},
                                                     {"actv", "activation"},
                                                     {"actv_grad", "activation gradient"},
                                                     {"grad_unreduced", "unreduced gradient"},
                                                     {"grad_reduced", "reduced gradient"},
                                                     {"mg_direction", "sign agreement"},
                                                     {"exp_avg", "first moment"},
                                                     {"exp_avg_sq", "second moment"},
                                                     {"update", "update"},
                                                     {"ratio", "ratio"},
                                                     {"param_updated", "updated weight"},
                                                     {"cc", "exchanged tensor"}}};
  return kNames[static_cast<int>(kind)];
}

double ValueOf(Statistic statistic, const Summary& summary) {
  switch (statistic) {
    case Statistic::kMin:
      return summary.nans > 0 ? NAN : summary.min;
    case Statistic::kMax:
      return summary.nans > 0 ? NAN : summary.max;
    case Statistic::kNorm:
      return std::sqrt(summary.squares);
    case Statistic::kMean:
      return summary.sum / summary.count;
    case Statistic::kZeros:
      return summary.zeros / summary.count;
    case Statistic::kNans:
      break;
  }
  return summary.nans;
}

// The squares of FP32 numbers cannot overflow FP64.
bool IsFinite(const Summary& summary) { return std::isfinite(summary.squares); }

std::string OperationOf(const Key& key) {
  constexpr std::array kNames = {"", "recv", "all_gather", "reduce_scatter", "all_reduce", "send"};
  const char* name = kNames[static_cast<int>(key.exchange)];
  const char* pass = key.period == Period::kUpdated ? "update." : key.backward ? "backward." : "forward.";
  if (key.exchange == Exchange::kReceive || key.exchange == Exchange::kSend) return absl::StrCat(pass, name);
  return absl::StrCat(pass, key.period == Period::kMicroBatches ? absl::StrCat(key.call, ".") : "", name,
                      key.is_result ? ".output" : ".input");
}

StepReadings Merge(StepReadings parts) {
  std::erase_if(parts.summaries, [](const Reading& part) { return part.summary.count == 0; });
  return {JoinEqualKeys(std::move(parts.summaries),
                        [](Reading& whole, const Reading& part) { whole.summary.Merge(part.summary); }),
          JoinEqualKeys(std::move(parts.histograms), [](BinnedReading& whole, const BinnedReading& part) {
            std::ranges::transform(whole.bins, part.bins, whole.bins.begin(), std::plus());
          })};
}

}  // namespace eagerpipe::monitor
