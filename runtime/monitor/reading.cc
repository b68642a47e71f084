#include "runtime/monitor/reading.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <map>

#include "absl/strings/str_cat.h"

namespace eagerpipe::monitor {
namespace {

const char* ExchangeName(Exchange exchange) {
  switch (exchange) {
    case Exchange::kNothing:
      return "";
    case Exchange::kReceive:
      return "recv";
    case Exchange::kAllGather:
      return "all_gather";
    case Exchange::kReduceScatter:
      return "reduce_scatter";
    case Exchange::kAllReduce:
      return "all_reduce";
    case Exchange::kSend:
      return "send";
  }
  std::abort();
}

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
  switch (kind) {
    case Kind::kWeightBefore:
      return {"param_origin", "weight"};
    case Kind::kActivation:
      return {"actv", "activation"};
    case Kind::kActivationGrad:
      return {"actv_grad", "activation gradient"};
    case Kind::kUnreducedGrad:
      return {"grad_unreduced", "unreduced gradient"};
    case Kind::kReducedGrad:
      return {"grad_reduced", "reduced gradient"};
    case Kind::kSignAgreement:
      return {"mg_direction", "sign agreement"};
    case Kind::kMomentum:
      return {"exp_avg", "first moment"};
    case Kind::kVariance:
      return {"exp_avg_sq", "second moment"};
    case Kind::kUpdate:
      return {"update", "update"};
    case Kind::kRatio:
      return {"ratio", "ratio"};
    case Kind::kWeightAfter:
      return {"param_updated", "updated weight"};
    case Kind::kExchanged:
      return {"cc", "exchanged tensor"};
    case Kind::kLinear:
      return {"linear_hook", "matrix"};
    case Kind::kAttention:
      return {"attention_hook", "attention entropy of"};
    case Kind::kRouterWeight:
      return {"moe_router_weight_hook", "router weight"};
    case Kind::kRouterLogits:
      return {"moe_router_logit_hook", "routing entropy of"};
  }
  std::abort();
}

std::span<const Statistic> FixedStatisticsOf(Kind kind) {
  static const std::map<Kind, std::vector<Statistic>> fixed = {
      {Kind::kSignAgreement, {Statistic::kMean}},
      {Kind::kLinear, {Statistic::kStableRank, Statistic::kSpectralNorm}},
      {Kind::kAttention, {Statistic::kEntropy, Statistic::kSoftmaxMax}},
      {Kind::kRouterWeight, {Statistic::kSimilarity}},
      {Kind::kRouterLogits, {Statistic::kExpertEntropy}}};
  const auto found = fixed.find(kind);
  return found == fixed.end() ? std::span<const Statistic>() : found->second;
}

double ValueOf(Statistic statistic, const Reading& reading) {
  const Summary& summary = reading.summary;
  switch (statistic) {
    case Statistic::kMin:
      return summary.nans > 0 ? NAN : summary.min;
    case Statistic::kMax:
      return summary.nans > 0 ? NAN : summary.max;
    case Statistic::kNorm:
      return std::sqrt(summary.squares);
    case Statistic::kMean:
    case Statistic::kEntropy:
    case Statistic::kExpertEntropy:
      return summary.sum / summary.count;
    case Statistic::kZeros:
      return summary.zeros / summary.count;
    case Statistic::kNans:
      return summary.nans;
    case Statistic::kStableRank:  // msprobe's, which is the root of the usual one
      return reading.extra == 0 ? 0 : std::sqrt(summary.squares) / reading.extra;
    case Statistic::kSpectralNorm:
    case Statistic::kSimilarity:
      return reading.extra;
    case Statistic::kSoftmaxMax:
      return reading.extra / summary.count;
  }
  std::abort();
}

// The squares of FP32 numbers cannot overflow FP64.
bool IsFinite(const Summary& summary) { return std::isfinite(summary.squares); }

std::string OperationOf(const Key& key) {
  const char* name = ExchangeName(key.exchange);
  const char* pass = key.period == Period::kUpdated ? "update." : key.backward ? "backward." : "forward.";
  if (key.exchange == Exchange::kReceive || key.exchange == Exchange::kSend) return absl::StrCat(pass, name);
  return absl::StrCat(pass, key.period == Period::kMicroBatches ? absl::StrCat(key.call, ".") : "", name,
                      key.is_result ? ".output" : ".input");
}

StepReadings Merge(StepReadings parts) {
  std::erase_if(parts.summaries, [](const Reading& part) { return part.summary.count == 0; });
  return {JoinEqualKeys(std::move(parts.summaries), std::mem_fn(&Reading::Merge)),
          JoinEqualKeys(std::move(parts.histograms), [](BinnedReading& whole, const BinnedReading& part) {
            std::ranges::transform(whole.bins, part.bins, whole.bins.begin(), std::plus());
          })};
}

}  // namespace eagerpipe::monitor
