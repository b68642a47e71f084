// The lists of GEMMs that CUTLASS is given describe the experts' matmuls.
#include "kernels/cuda/vendor/grouped_paths.h"

#include <vector>

#include "kernels/cuda/vendor/cutlass/grouped_gemm.h"
#include "kernels/device/cuda_stream.h"
#include "tests/support/backend.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

class EmulatorsCutlass : public testing::Test {
 protected:
  static constexpr int kExperts = 4, kRows = 11;

  static absl::StatusOr<std::unique_ptr<cuda::GroupedPath>> Create(int64_t hidden, int64_t width) {
    return cuda::VendorGroupedPaths({kExperts, hidden, width, kRows, DType::kBF16}).back().create();
  }

  GroupedOperands Operands(GroupedPass pass, int64_t outputs, int64_t inputs) {
    const Tensor x = backend_.Random(DType::kBF16, kRows, inputs),
                 y = backend_.Random(DType::kBF16, kRows, outputs);
    const Tensor offsets = backend_.Uninitialized(DType::kI32, 1, kExperts + 1);
    if (pass == GroupedPass::kWeightGrad)
      return {pass, backend_.Random(DType::kF32, kExperts * outputs, inputs), y, x, offsets};
    const Tensor weight = backend_.Random(DType::kBF16, kExperts * outputs, inputs);
    return pass == GroupedPass::kForward ? GroupedOperands{pass, y, x, weight, offsets}
                                         : GroupedOperands{pass, x, y, weight, offsets};
  }

  std::vector<float> Expected(const GroupedOperands& operands, const std::vector<float>& offsets) {
    const std::vector<float> a = backend_.Download(operands.a), b = backend_.Download(operands.b);
    std::vector<float> out =
        operands.accumulate ? backend_.Download(operands.out) : std::vector<float>(operands.out.size());
    const int64_t outputs = operands.outputs(), inputs = operands.inputs();
    for (int64_t row = 0, expert = 0; row < kRows; ++row) {
      while (float(row) >= offsets[expert + 1]) ++expert;
      for (int64_t i = 0; i < outputs * inputs; ++i) {
        const int64_t x = row * inputs + i % inputs, y = row * outputs + i / inputs,
                      w = expert * outputs * inputs + i;
        if (operands.pass == GroupedPass::kForward) out[y] += a[x] * b[w];
        if (operands.pass == GroupedPass::kInputGrad) out[x] += a[y] * b[w];
        if (operands.pass == GroupedPass::kWeightGrad) out[w] += a[y] * b[x];
      }
    }
    return out;
  }

  Backend backend_{DeviceKind::kCuda};
  cuda::Context context_{NativeStream(backend_.stream()), backend_.Output(DType::kF32, 1 << 17, 1).AsBytes()};
};

TEST_F(EmulatorsCutlass, AGraphFollowsTheOffsetsThroughEmptyExpertsAndPanels) {
  constexpr int64_t kWide = cuda::kPanelColumns + 8;
  const std::unique_ptr<cuda::GroupedPath> path = Create(kWide, 8).value();
  for (const auto& [outputs, inputs] : {std::pair<int64_t, int64_t>(kWide, 8), {16, kWide}}) {
    for (const auto& [pass, accumulate] : {std::pair(GroupedPass::kForward, false),
                                           {GroupedPass::kInputGrad, false},
                                           {GroupedPass::kWeightGrad, false},
                                           {GroupedPass::kWeightGrad, true}}) {
      GroupedOperands operands = Operands(pass, outputs, inputs);
      operands.accumulate = accumulate;
      const std::unique_ptr<Graph> graph =
          backend_.stream().Capture([&] { EXPECT_EQ(ErrorOf(path->Run(context_, operands)), ""); });
      for (const std::vector<float>& offsets :
           {std::vector<float>{0, 1, 4, 4, kRows}, {0, 0, kRows, kRows, kRows}}) {
        const std::vector<float> expected = Expected(operands, offsets);
        backend_.stream().Copy(operands.offsets, backend_.Upload(DType::kI32, 1, kExperts + 1, offsets));
        graph->Launch();
        EXPECT_LT(RelativeError(backend_.Download(operands.out), expected), 0.004)
            << int(pass) << " " << outputs;
      }
    }
  }
}

TEST_F(EmulatorsCutlass, RowsThatAreNotAlignedAreRefused) {
  EXPECT_THAT(ErrorOf(Create(16, 12)), testing::HasSubstr("multiples of 8"));
  EXPECT_THAT(ErrorOf(Create(12, 16)), testing::HasSubstr("multiples of 8"));
  GroupedOperands operands = Operands(GroupedPass::kForward, 16, 16);
  operands.b.data += 8;
  EXPECT_THAT(ErrorOf(Create(16, 8).value()->Run(context_, operands)),
              testing::HasSubstr("aligned to 16 bytes"));
}

}  // namespace
}  // namespace eagerpipe
