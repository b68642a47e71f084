#pragma once

#include <cstring>

#include "kernels/expert_arguments.h"

namespace eagerpipe {

// One token's routing, for both back ends. `Lanes` are the threads that share the token: a warp, or on the
// CPU one thread. It has `index`, `kCount`, and `Sum`, `Max` and `Sync`, which all of them call together.

// A value and its index as one number: larger values first, then lower indices. The order is total, so that
// even NaN scores give distinct experts that exist.
struct Ranking {
  static constexpr uint64_t kAboveAll = ~uint64_t{0};

  EP_HOST_DEVICE static uint64_t Of(float value, int index) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | (kMaxExperts - index);
  }
  EP_HOST_DEVICE static int IndexOf(uint64_t rank) {
    return kMaxExperts - static_cast<int>(rank & 0xFFFFFFFFU);
  }
};

// The largest `rank_of(i)` under `limit`, for i in [0, count).
template <typename Lanes, typename RankOf>
EP_HOST_DEVICE uint64_t BestBelow(const Lanes& lanes, uint64_t limit, int count, RankOf rank_of) {
  uint64_t best = 0;
  for (int i = lanes.index; i < count; i += Lanes::kCount) {
    const uint64_t rank = rank_of(i);
    if (rank < limit && rank > best) best = rank;
  }
  return lanes.Max(best);
}

// Overwrites the logits, and returns the scores' sum.
template <typename Lanes>
EP_HOST_DEVICE float ScoreExperts(const Lanes& lanes, const RouterShape& shape, float* scores) {
  const bool is_softmax = shape.score == RouterScore::kSoftmax;
  float largest = -INFINITY, total = 0;
  for (int i = lanes.index; i < shape.experts; i += Lanes::kCount) largest = fmaxf(largest, scores[i]);
  largest = lanes.Max(largest);
  for (int i = lanes.index; i < shape.experts; i += Lanes::kCount)
    total += scores[i] = is_softmax ? expf(scores[i] - largest) : 1 / (1 + expf(-scores[i]));
  total = lanes.Sum(total);
  if (!is_softmax) return total + kTinyScoreSum;
  for (int i = lanes.index; i < shape.experts; i += Lanes::kCount) scores[i] /= total;
  return 1;
}

// A bit for each group that the token may choose from.
template <typename Lanes, typename Merit>
EP_HOST_DEVICE uint64_t BestGroups(const Lanes& lanes, const RouterShape& shape, Merit merit) {
  if (shape.top_groups == shape.groups) return ~uint64_t{0};
  const int size = shape.experts / shape.groups;
  const auto rank_of = [&](int group) {
    float first = -INFINITY, second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = fmaxf(second, fminf(first, merit(expert)));
      first = fmaxf(first, merit(expert));
    }
    return Ranking::Of(first + second, group);
  };
  uint64_t groups = 0, last = Ranking::kAboveAll;
  for (int i = 0; i < shape.top_groups; ++i) {
    last = BestBelow(lanes, last, shape.groups, rank_of);
    groups |= uint64_t{1} << Ranking::IndexOf(last);
  }
  return groups;
}

template <typename Lanes>
EP_HOST_DEVICE void RouteToken(const Lanes& lanes, const Routing& routing, const float* bias, int64_t token) {
  const RouterShape& shape = routing.shape;
  float* scores = routing.scores.Row<float>(token);
  const float total = ScoreExperts(lanes, shape, scores);
  lanes.Sync();
  const auto merit = [&](int expert) { return scores[expert] + (bias != nullptr ? bias[expert] : 0); };
  const uint64_t groups = BestGroups(lanes, shape, merit);
  const int group_size = shape.experts / shape.groups;
  const auto rank_of = [&](int expert) {
    return shape.groups == 1 || (groups >> expert / group_size & 1) != 0 ? Ranking::Of(merit(expert), expert)
                                                                         : 0;
  };
  auto* experts = routing.experts.Row<int32_t>(token);
  uint64_t last = Ranking::kAboveAll;
  float chosen = kTinyScoreSum;
  for (int i = 0; i < shape.top_k; ++i) {
    last = BestBelow(lanes, last, shape.experts, rank_of);
    chosen += scores[Ranking::IndexOf(last)];
    if (i % Lanes::kCount == lanes.index) experts[i] = Ranking::IndexOf(last);
  }
  for (int i = lanes.index; i < shape.top_k; i += Lanes::kCount)
    routing.weights.Row<float>(token)[i] = shape.scale * scores[experts[i]] / (shape.normalizes ? chosen : 1);
  if (lanes.index == 0) *routing.totals.Row<float>(token) = total;
}

// The auxiliary loss is this times the sum, over tokens and experts, of the count times the probability.
EP_HOST_DEVICE inline double AuxLossFactor(const RouterShape& shape, double choices) {
  return choices > 0 ? static_cast<double>(shape.experts) * shape.top_k / (choices * choices) : 0;
}

// Adds one micro-batch to a layer's statistics. `probabilities` are each expert's, summed over the tokens.
template <typename Lanes>
EP_HOST_DEVICE void AddToLoadStatistics(const Lanes& lanes, const RouterShape& shape, const int32_t* counts,
                                        const double* probabilities, double* statistics) {
  double choices = 0, sum = 0;
  for (int i = lanes.index; i < shape.experts; i += Lanes::kCount) {
    statistics[i] += counts[i];
    choices += counts[i];
    sum += counts[i] * probabilities[i];
  }
  const double loss = AuxLossFactor(shape, lanes.Sum(choices)) * lanes.Sum(sum);
  // Multiples of 2^-26 add up exactly, so the order of the micro-batches changes no bit.
  if (lanes.index == 0) statistics[shape.experts] += rint(loss * 0x1p26) * 0x1p-26;
}

// The gradient of one token's logits, of which the padding gets zeros.
template <typename T, typename Lanes>
EP_HOST_DEVICE void RouteTokenBackward(const Lanes& lanes, const Routing& routing,
                                       const RoutingGradients& gradients, int64_t token) {
  const RouterShape& shape = routing.shape;
  const float *scores = routing.scores.Row<float>(token), *dweights = gradients.dweights.Row<float>(token);
  const auto* experts = routing.experts.Row<int32_t>(token);
  float chosen = kTinyScoreSum, weighted = 0;
  for (int i = 0; i < shape.top_k; ++i) {
    chosen += scores[experts[i]];
    weighted += scores[experts[i]] * dweights[i];
  }
  const float factor = shape.scale / (shape.normalizes ? chosen : 1),
              mean_dweight = shape.normalizes ? weighted / chosen : 0;

  const auto* counts = gradients.load.counts.Row<int32_t>(0);
  const bool balances = gradients.aux_loss_scale != 0 && !gradients.load.IsPadding(token);
  float per_count = 0, mean_count = 0;
  if (balances) {
    const float total = *routing.totals.Row<float>(token);
    int32_t choices = 0;
    for (int i = lanes.index; i < shape.experts; i += Lanes::kCount) {
      choices += counts[i];
      mean_count += static_cast<float>(counts[i]) * scores[i];
    }
    per_count =
        gradients.aux_loss_scale * static_cast<float>(AuxLossFactor(shape, lanes.Sum(choices))) / total;
    mean_count = lanes.Sum(mean_count) / total;
  }

  // Softmax subtracts the mean of the scores' gradients. Normalised weights and the auxiliary loss add none
  // to it.
  const float mean_dscore = shape.normalizes ? 0 : factor * weighted;
  T* dlogits = gradients.dlogits.Row<T>(token);
  for (int expert = lanes.index; expert < gradients.dlogits.cols; expert += Lanes::kCount) {
    float dlogit = 0;
    if (expert < shape.experts) {
      float dscore = balances ? per_count * (static_cast<float>(counts[expert]) - mean_count) : 0;
      for (int i = 0; i < shape.top_k; ++i)
        dscore += experts[i] == expert ? factor * (dweights[i] - mean_dweight) : 0;
      const float score = scores[expert];
      dlogit = score * (shape.score == RouterScore::kSoftmax ? dscore - mean_dscore : dscore * (1 - score));
    }
    dlogits[expert] = T(dlogit);
  }
}

}  // namespace eagerpipe
