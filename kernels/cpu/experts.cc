#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"
#include "kernels/routing.h"

namespace eagerpipe::cpu {

void Route(const Routing& routing, Tensor bias) {
  ParallelRows(routing.scores,
               [&](int64_t token) { RouteToken(OneLane(), routing, bias.As<float>(), token); });
}

void RouteBackward(const Routing& routing, const RoutingGradients& gradients) {
  WithElementType(gradients.dlogits, [&]<typename T>() {
    ParallelRows(routing.scores,
                 [&](int64_t token) { RouteTokenBackward<T>(OneLane(), routing, gradients, token); });
  });
}

void CountLoad(const ExpertLoad& load, const Routing& routing, bool accumulate, Tensor statistics) {
  const RouterShape& shape = routing.shape;
  auto* counts = load.counts.As<int32_t>();
  auto* probabilities = load.probabilities.As<double>();
  if (!accumulate) {
    std::fill_n(counts, shape.experts, 0);
    std::fill_n(probabilities, shape.experts, 0);
  }
  for (int64_t token = 0; token < routing.scores.rows; ++token) {
    if (load.IsPadding(token)) continue;
    for (int i = 0; i < shape.top_k; ++i) ++counts[routing.experts.Row<int32_t>(token)[i]];
    for (int expert = 0; expert < shape.experts; ++expert)
      probabilities[expert] += routing.scores.Row<float>(token)[expert] / *routing.totals.Row<float>(token);
  }
  if (!statistics.empty())
    AddToLoadStatistics(OneLane(), shape, counts, probabilities, statistics.As<double>());
}

void SortChoices(const ExpertRows& sorted, Tensor experts) {
  const auto* chosen = experts.As<int32_t>();
  std::vector<int32_t> next(sorted.offsets.size());
  for (int64_t choice = 0; choice < experts.size(); ++choice) ++next[chosen[choice] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, sorted.offsets.As<int32_t>());
  for (int64_t choice = 0; choice < experts.size(); ++choice)
    sorted.rows.As<int32_t>()[choice] = next[chosen[choice]]++;
}

void PermuteRows(Tensor to, Tensor rows, const RowSource& from) {
  WithElementType(to, [&]<typename T>() {
    ParallelRows(to, [&](int64_t choice) {
      std::copy_n(from.values.Row<T>(from.RowOf(choice, rows.cols)), to.cols,
                  to.Row<T>(rows.As<int32_t>()[choice]));
    });
  });
}

void CombineRows(Tensor out, Tensor from, Tensor rows, Tensor addend) {
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t token) {
      thread_local std::vector<float> buffer;
      buffer.assign(out.cols, 0);
      float* sums = buffer.data();
      const auto add = [&](const T* row) {
        for (int64_t i = 0; i < out.cols; ++i) sums[i] += float(row[i]);
      };
      for (int64_t choice = 0; choice < rows.cols; ++choice)
        add(from.Row<T>(rows.Row<int32_t>(token)[choice]));
      if (!addend.empty()) add(addend.Row<T>(token));
      std::transform(sums, sums + out.cols, out.Row<T>(token), [](float sum) { return T(sum); });
    });
  });
}

}  // namespace eagerpipe::cpu
