#include <cmath>
#include <numeric>

#include "tests/support/backend.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

class Summaries : public OnEachDevice {
 protected:
  // In FP64, which `Backend::Download` would round.
  static std::vector<std::vector<double>> ResultsOf(Backend& backend, std::vector<SummaryTask> tasks,
                                                    int64_t values = kSummaryValues) {
    const Tensor all = backend.Uninitialized(DType::kF64, std::ssize(tasks), values);
    for (int64_t i = 0; i < all.rows; ++i) tasks[i].out = all.Rows(i, 1);
    backend.ops().Summarize(tasks, /*zero_below=*/1.5F);
    const Memory memory = backend.device().Allocate(all.bytes(), MemoryKind::kPinnedHost).value();
    const Tensor host{memory.get(), DType::kF64, all.rows, values};
    backend.stream().Copy(host, all);
    backend.stream().Synchronize();
    std::vector<std::vector<double>> results;
    for (int64_t i = 0; i < all.rows; ++i)
      results.emplace_back(host.Rows(i, 1).As<double>(), host.Rows(i + 1, 0).As<double>());
    return results;
  }
};

// More tasks than one launch takes, at every alignment and length.
TEST_P(Summaries, RunsOfWholeNumbersHaveTheirClosedForms) {
  std::vector<float> numbers(256);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Backend backend(GetParam());
    const Tensor all = backend.Upload(dtype, 256, 1, numbers);
    std::vector<SummaryTask> tasks;
    for (int n = 0; n < 128; ++n) tasks.push_back({all.Rows(n, n + 1)});  // n to 2n
    const auto results = ResultsOf(backend, tasks);
    for (int i = 0; i < 128; ++i) {
      const double n = i;
      EXPECT_THAT(results[i], testing::ElementsAre(n, 2 * n, 3 * n * (n + 1) / 2,
                                                   n * (n + 1) * (14 * n + 1) / 6, n + 1, i < 2 ? 1 : 0, 0));
    }
  }
}

// Longer than all the blocks of a launch take at once. Padding holds NaN.
TEST_P(Summaries, PaddingIsLeftOutOfALargeTensor) {
  constexpr int64_t kRows = 4100, kCols = 4160, kPadding = 59, kCount = kRows * (kCols - kPadding);
  Backend backend(GetParam());
  const Tensor x = backend.Output(DType::kBF16, kRows, kCols);
  for (int64_t row = 0; row < kRows; ++row)
    backend.stream().Zero(x.Rows(row, 1).Flat().Rows(0, kCols - kPadding));
  backend.ops().FillNormal(x.Rows(kRows - 1, 1), 0, -2, 0);
  EXPECT_THAT(ResultsOf(backend, {{.x = x, .padding = kPadding}})[0],
              testing::ElementsAre(-2, 0, -2 * kCount / kRows, 4 * kCount / kRows, kCount,
                                   kCount - kCount / kRows, 0));
}

TEST_P(Summaries, SquaresOutsideFp32sRangeAreKept) {
  Backend backend(GetParam());
  for (const int exponent : {-100, -60, 60, 127}) {
    const std::vector<float> values(1000, std::ldexp(1.0F, exponent));
    const std::vector<double> result =
        ResultsOf(backend, {{backend.Upload(DType::kF32, 1, 1000, values)}})[0];
    EXPECT_EQ(result[2], std::ldexp(1000.0, exponent));
    EXPECT_EQ(result[3], std::ldexp(1000.0, 2 * exponent));
  }
}

TEST_P(Summaries, NansAreCountedAndInfinitiesAreNot) {
  Backend backend(GetParam());
  std::vector<float> values(100);
  values[3] = values[40] = values[99] = NAN;
  values[17] = -INFINITY;
  EXPECT_THAT(ResultsOf(backend, {{backend.Upload(DType::kBF16, 1, 100, values)}})[0],
              testing::ElementsAre(-INFINITY, 0, testing::IsNan(), testing::IsNan(), 100, 96, 3));
}

TEST_P(Summaries, RatiosSkipZeroOverZeroAndFillTheirBins) {
  Backend backend(GetParam());
  const SummaryTask task{backend.Upload(DType::kF32, 1, 5, {1, 0, -9, 1, 3}),
                         backend.Upload(DType::kF32, 1, 5, {16, 0, 9, 1, 144}),
                         {SummaryFormula::kAdamRatio}};
  std::vector<double> expected = {-3, 1, -1.5, 10.125, 4, 3, 0};
  expected.resize(kSummaryValues + kSummaryBins);
  expected[kSummaryValues] = expected.back() = 1;
  expected[kSummaryValues + 18] = 2;  // from 0.2 to 0.267
  EXPECT_EQ(ResultsOf(backend, {task}, std::ssize(expected))[0], expected);
}

EP_INSTANTIATE_ON_EACH_DEVICE(Summaries);

}  // namespace
}  // namespace eagerpipe
