#include <bit>
#include <cmath>
#include <numeric>

#include "tests/support/backend.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;

TEST(BFloat16, RoundsToNearestEvenAndKeepsNan) {
  const auto round = [](uint32_t word) { return BFloat16(std::bit_cast<float>(word)).bits; };
  EXPECT_EQ(round(0x3F808000), 0x3F80);
  EXPECT_EQ(round(0x3F818000), 0x3F82);
  EXPECT_EQ(round(0x3F808001), 0x3F81);
  EXPECT_TRUE(std::isnan(float(BFloat16(std::bit_cast<float>(0x7F800001U)))));
}

class ClosedForm : public OnEachDevice {};

// Past the CPU's tile and depth sizes. Small whole numbers keep every sum exact.
TEST_P(ClosedForm, LargeProductIsExact) {
  constexpr int kRows = 530, kCols = 1030, kDepth = 4100;
  std::vector<float> a(size_t{kRows} * kDepth), b(size_t{kCols} * kDepth), expected(size_t{kRows} * kCols);
  for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<float>(i / kDepth % 7);
  for (size_t i = 0; i < b.size(); ++i) b[i] = static_cast<float>(i / kDepth % 5 + i % kDepth % 2);
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t sum = i / kCols % 7 * (i % kCols % 5 * kDepth + kDepth / 2);
    expected[i] = static_cast<float>(sum);
  }
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Backend backend(GetParam());
    const Tensor out = backend.Output(DType::kF32, kRows, kCols);
    backend.ops().Matmul(out, backend.Upload(dtype, kRows, kDepth, a),
                         backend.Upload(dtype, kCols, kDepth, b), {.transpose_b = true});
    EXPECT_TRUE(backend.Download(out) == expected);
  }
}

TEST_P(ClosedForm, RandomValuesHaveNormalMoments) {
  Backend backend(GetParam());
  const Tensor tensor = backend.Output(DType::kF32, 1000, 1000);
  backend.ops().FillNormal(tensor, 42, 0, 1);
  std::vector<float> moments(4);
  for (const float value : backend.Download(tensor)) {
    for (int power = 0; power < 4; ++power)
      moments[power] += std::pow(value, static_cast<float>(power + 1)) / 1e6F;
  }
  EXPECT_THAT(moments, ElementsAre(FloatNear(0, 0.01F), FloatNear(1, 0.01F), FloatNear(0, 0.03F),
                                   FloatNear(3, 0.06F)));
}

TEST_P(ClosedForm, HugeLogitsGiveAFiniteLoss) {
  Backend backend(GetParam());
  const Tensor logits = backend.Upload(DType::kF32, 1, 4, {1e4F, -1e4F, 0, NAN}),
               loss = backend.Upload(DType::kF64, 1, 1, {0});
  backend.ops().CrossEntropy(logits, {loss, backend.Upload(DType::kI32, 1, 1, {1}), 3, backend.Scalar(1)});
  EXPECT_THAT(backend.Download(loss), ElementsAre(2e4F));
  EXPECT_THAT(backend.Download(logits), ElementsAre(1, -1, 0, 0));
}

// Padding may overflow without harm.
TEST_P(ClosedForm, AMaskedRowHasZeroGradientWhateverItsLogits) {
  constexpr int kSize = 16;
  std::vector<float> values(size_t{kSize} * kSize, 1);
  values[0] = NAN, values[kSize] = INFINITY, values[kSize + 1] = -INFINITY;
  for (const bool fp8 : {false, true}) {
    Backend backend(GetParam());
    Operand logits = backend.Upload(DType::kBF16, kSize, kSize, values);
    const Tensor codes =
        backend.Upload(DType::kU8, 2, values.size(), std::vector<float>(2 * values.size(), 1));
    if (fp8) {
      logits.format = Fp8Format::kE5M2;
      logits.by_rows = codes.As<uint8_t>();
      logits.by_columns = codes.Rows(1, 1).As<uint8_t>();
      logits.column_stride = kSize;
      logits.scale = backend.Upload(DType::kF32, 1, 4, {1, 1, 0, 0}).As<Fp8Scale>();
    }
    const Tensor loss = backend.Upload(DType::kF64, 1, 1, {0}),
                 targets = backend.Upload(DType::kI32, kSize, 1, std::vector<float>(kSize, -1));
    backend.ops().CrossEntropy(logits, {loss, targets, kSize, backend.Scalar(1)});
    EXPECT_THAT(backend.Download(loss), ElementsAre(0));
    EXPECT_THAT(backend.Download(fp8 ? codes : logits.plain), Each(0));
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(ClosedForm);

// 16,384 x 151,936 is 2.5 billion elements.
// Ids repeat once, about as often as a run of the GPU's kernel is long, and several times that. Sums are
// exact.
TEST_P(ClosedForm, TheEmbeddingsGradientAddsEveryRepeatOfAToken) {
  const std::vector<int> repeats = {70, 1, 65, 64, 63, 129, 2, 128, 200};
  constexpr int kFirstHeld = 1, kWidth = 9;
  std::vector<float> ids, rows, expected((repeats.size() - 2) * kWidth, 3);
  for (int turn = 0; turn < 200; ++turn) {
    for (int id = 0; id < std::ssize(repeats); ++id) {
      if (turn >= repeats[id]) continue;
      ids.push_back(static_cast<float>(id));
      for (int column = 0; column < kWidth; ++column) {
        rows.push_back(static_cast<float>(ids.size() + column));
        const int at = (id - kFirstHeld) * kWidth + column;
        if (at >= 0 && at < std::ssize(expected)) expected[at] += 2 * rows.back();
      }
    }
  }
  Backend backend(GetParam());
  const Tensor table = backend.Upload(DType::kF32, std::ssize(expected) / kWidth, kWidth,
                                      std::vector<float>(expected.size(), 3));
  backend.ops().EmbedBackward(table, backend.Upload(DType::kF32, std::ssize(ids), kWidth, rows),
                              {backend.Upload(DType::kI32, std::ssize(ids), 1, ids), kFirstHeld}, 2);
  EXPECT_EQ(backend.Download(table), expected);
}

class PastTwoBillionElements : public OnEachDevice {
 protected:
  static constexpr int64_t kTokens = 16384, kVocabulary = 151936;

  void SetUp() override {
    if (IsEmulated()) GTEST_SKIP() << "needs a real GPU";
    OnEachDevice::SetUp();
  }

  static bool HasRoom(Backend& backend, int64_t bytes_each) {
    return backend.device().FreeBytes() > kTokens * kVocabulary * (bytes_each + 1);
  }
};

TEST_P(PastTwoBillionElements, LastRowOfLogitsAndOfAnEmbeddingIsRight) {
  Backend backend(GetParam(), false, 2);
  if (!HasRoom(backend, 2)) GTEST_SKIP() << "needs more free memory: 7 GiB";
  const Tensor logits = backend.Uninitialized(DType::kBF16, kTokens, kVocabulary);
  backend.stream().Zero(logits);
  std::vector<float> targets(kTokens, -1), expected(kVocabulary, float(BFloat16(1.0F / kVocabulary)));
  targets.back() = kVocabulary - 1;
  expected.back() = -1;
  const Tensor loss = backend.Upload(DType::kF64, 1, 1, {0});
  backend.ops().CrossEntropy(
      logits, {loss, backend.Upload(DType::kI32, kTokens, 1, targets), kVocabulary, backend.Scalar(1)});
  EXPECT_NEAR(backend.Download(loss)[0], std::log(kVocabulary), 1e-5);
  EXPECT_TRUE(backend.Download(logits.Rows(kTokens - 1, 1)) == expected);

  const Tensor row = backend.Output(DType::kBF16, 1, kVocabulary);
  backend.ops().Embed(row, logits, backend.Upload(DType::kI32, 1, 1, {kTokens - 1}), false);
  EXPECT_TRUE(backend.Download(row) == expected);
}

TEST_P(PastTwoBillionElements, ProductAndParameterKernelsReachTheEnd) {
  Backend backend(GetParam(), false, 2);
  if (!HasRoom(backend, 4)) GTEST_SKIP() << "needs more free memory: 12 GiB";
  const Tensor big = backend.Uninitialized(DType::kF32, kVocabulary, kTokens),
               sum = backend.Upload(DType::kF64, 1, 1, {0});
  const auto ones = [&](int64_t cols) {
    return backend.Upload(DType::kBF16, 1, cols, std::vector<float>(cols, 1));
  };
  backend.ops().Matmul(big, ones(kVocabulary), ones(kTokens), {.transpose_a = true});
  backend.ops().Add(big, big);
  backend.ops().SumSquares(sum, big);
  EXPECT_THAT(backend.Download(sum), ElementsAre(4.0F * kTokens * kVocabulary));
  backend.ops().EmbedBackward(big, ones(kTokens), backend.Upload(DType::kI32, 1, 1, {kVocabulary - 1}));
  EXPECT_THAT(backend.Download(big.Rows(kVocabulary - 1, 1)), Each(3));
}

EP_INSTANTIATE_ON_EACH_DEVICE(PastTwoBillionElements);

}  // namespace
}  // namespace eagerpipe
