#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/summary.h"
#include "models/layers/layer.h"
#include "scheduler/plan.h"

namespace eagerpipe::monitor {

// What is read of a tensor or a parameter. Each kind has its own files.
enum class Kind : uint8_t {
  kWeightBefore,
  kActivation,
  kActivationGrad,
  kUnreducedGrad,
  kReducedGrad,
  kSignAgreement,
  kMomentum,
  kVariance,
  kUpdate,
  kRatio,
  kWeightAfter,
  kExchanged,
  kLinear,
  kAttention,
  kRouterWeight,
  kRouterLogits,
};
inline constexpr int kKinds = 16;

// msprobe's L2 features. Each has its own statistics, and its files' name is its key in `l2_targets`.
inline constexpr std::array kFeatureKinds = {Kind::kLinear, Kind::kAttention, Kind::kRouterWeight,
                                             Kind::kRouterLogits};

struct KindNames {
  const char* file;  // msprobe's, where it has one
  const char* words;
};
KindNames NamesOf(Kind kind);

enum class Statistic : uint8_t {
  kMin,
  kMax,
  kNorm,
  kMean,
  kZeros,
  kNans,
  kStableRank,
  kSpectralNorm,
  kEntropy,
  kSoftmaxMax,
  kSimilarity,
  kExpertEntropy,
};
inline constexpr std::array kStatisticNames = {"min",
                                               "max",
                                               "norm",
                                               "mean",
                                               "zeros",
                                               "nans",
                                               "sr",
                                               "kernel_norm",
                                               "entropy",
                                               "softmax_max",
                                               "router_weight_similarity",
                                               "per_token_expert_entropy"};
inline constexpr auto kOpNames = std::span(kStatisticNames).first<6>();  // what `ops` may list
inline const char* NameOf(Statistic statistic) { return kStatisticNames[static_cast<int>(statistic)]; }

// Empty for a kind that has those of `ops`.
std::span<const Statistic> FixedStatisticsOf(Kind kind);

bool IsFinite(const Summary& summary);

enum class Period : uint8_t { kStart, kMicroBatches, kAccumulated, kSummed, kReduced, kUpdated };
enum class Exchange : uint8_t { kNothing, kReceive, kAllGather, kReduceScatter, kAllReduce, kSend };

// Places along a layer, in the forward pass's order: the link before it, its parameters, each of its hook
// points, and the link after it.
inline constexpr int kLinkBefore = 0, kParameters = 1, kFirstHookPoint = 2,
                     kLinkAfter = kFirstHookPoint + kHookPoints;
inline int PlaceOf(HookPoint point) { return kFirstHookPoint + static_cast<int>(point); }

// A sort key that grows as a forward or a backward pass goes through the model.
inline int ProgressAt(int layer, int place, bool backward) {
  return (layer * (kLinkAfter + 1) + place) * (backward ? -1 : 1);
}

// What was read, and when in its step. In this order a tensor comes after those that it was computed from.
struct Key {
  Period period = Period::kStart;
  int micro_batch = kNone;
  bool backward = false;
  int progress = 0;
  Kind kind = Kind::kActivation;
  int call = 0;  // of a layer's collectives
  Exchange exchange = Exchange::kNothing;
  bool is_result = false;  // of a collective, not what went into it
  int subject = kNone;     // in the catalogue
  int stage = 0;
  int rank = 0;  // the first of those that share the tensor

  auto operator<=>(const Key&) const = default;
};

// Of an exchange, as in "forward.send" or "backward.1.reduce_scatter.output".
std::string OperationOf(const Key& key);

struct Reading {
  Key key;
  DType dtype = DType::kF32;
  bool is_asked_for = true;                // otherwise it only serves to trace a NaN
  Summary summary = Summary::OfNothing();  // of a softmax, it is that of its rows' entropies
  // A `WeightFeature`'s value, or the sum of the largest probabilities in attention's rows.
  double extra = 0;

  void Merge(const Reading& part) {
    summary.Merge(part.summary);
    extra += part.extra;
  }
};

// `kZeros` is a fraction, and `kNans` a count. A NaN makes all others NaN, as in PyTorch.
double ValueOf(Statistic statistic, const Reading& reading);

struct BinnedReading {
  Key key;
  std::array<double, kSummaryBins> bins = {};
};

struct StepReadings {
  std::vector<Reading> summaries;
  std::vector<BinnedReading> histograms;
};

// Joins the parts of each tensor, in their given order, and sorts the wholes by key.
StepReadings Merge(StepReadings parts);

}  // namespace eagerpipe::monitor
