#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

struct BinnedSummary {
  Summary summary = Summary::OfNothing();
  std::array<double, kSummaryBins> bins = {};
};

// Vectorised, and right unless its sum is NaN.
template <typename T>
Summary SummarizePlainly(const T* x, int64_t count, float zero_below) {
  float low = INFINITY, high = -INFINITY;
  double sum = 0, squares = 0;
  int zeros = 0;
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : sum, squares, zeros)
  for (int64_t i = 0; i < count; ++i) {
    const auto value = float(x[i]);
    low = value < low ? value : low;
    high = value > high ? value : high;
    sum += value;
    squares += double{value} * value;
    zeros += static_cast<int>(std::abs(value) < zero_below);
  }
  return {low, high, sum, squares, static_cast<double>(count), static_cast<double>(zeros), 0};
}

template <typename T>
BinnedSummary SummarizeRange(const SummaryTask& task, int64_t begin, int64_t end, float zero_below) {
  BinnedSummary result;
  const T* x = task.x.As<T>();
  const auto* y = task.y.As<float>();
  const int64_t cols = task.x.cols;
  const bool has_bins = task.has_bins();
  if (task.formula.kind == SummaryFormula::kFirst && task.padding == 0 && !has_bins) {
    const Summary plain = SummarizePlainly(x + begin, end - begin, zero_below);
    if (!std::isnan(plain.sum)) return {plain};
  }
  for (int64_t i = begin; i < end; ++i) {
    float value = 0;
    if (task.padding > 0 && i % cols >= cols - task.padding) continue;
    if (!task.formula.Apply(float(x[i]), y == nullptr ? 0 : y[i], value)) continue;
    result.summary.Add(value, zero_below);
    if (has_bins) ++result.bins[BinOf(value)];
  }
  return result;
}

}  // namespace

void Summarize(const std::vector<SummaryTask>& tasks, float zero_below) {
  for (const SummaryTask& task : tasks) {
    std::vector<BinnedSummary> parts(CeilDiv(task.x.size(), kGrainElements));
    WithElementType(task.x, [&]<typename T>() {
      ParallelChunks(task.x.size(), kGrainElements, [&](int64_t begin, int64_t end) {
        parts[begin / kGrainElements] = SummarizeRange<T>(task, begin, end, zero_below);
      });
    });
    BinnedSummary whole;
    for (const BinnedSummary& part : parts) {
      whole.summary.Merge(part.summary);
      for (int bin = 0; bin < kSummaryBins; ++bin) whole.bins[bin] += part.bins[bin];
    }
    *task.out.As<Summary>() = whole.summary;
    if (task.has_bins()) std::ranges::copy(whole.bins, task.out.As<double>() + kSummaryValues);
  }
}

}  // namespace eagerpipe::cpu
