#include <array>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

struct BinnedSummary {
  Summary summary = Summary::OfNothing();
  std::array<double, kSummaryBins> bins = {};
};

template <typename T>
BinnedSummary SummarizeRange(const SummaryTask& task, int64_t begin, int64_t end, float zero_below) {
  BinnedSummary result;
  const T* x = task.x.As<T>();
  const auto* y = task.y.As<float>();
  const int64_t cols = task.x.cols;
  const bool has_bins = task.has_bins();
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
      ParallelPieces(task.x.size(), kGrainElements, [&](int64_t begin, int64_t end) {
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
