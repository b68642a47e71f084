#include <array>
#include <span>

#include "absl/strings/str_format.h"
#include "tests/support/checks.h"
#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

// Aligned; odd everywhere; one token; rows wider than a block's pass, on each norm kernel; long rows of
// logits.
constexpr std::array kSizes = {
    OpSizes{{2, 512, 4, 2, 64}, 256, 520, 1001}, OpSizes{{3, 37, 3, 1, 6}, 43, 75, 101},
    OpSizes{{1, 1, 1, 1, 2}, 3, 1, 9},           OpSizes{{1, 200, 6, 2, 40}, 2056, 36, 50},
    OpSizes{{1, 13, 1, 1, 16}, 4100, 8, 5},      OpSizes{{1, 13, 2, 2, 256}, 8, 8, 5},
    OpSizes{{1, 300, 8, 1, 128}, 8, 8, 5},       OpSizes{{1, 9, 2, 1, 8}, kMaxHiddenSize, 12, 7},
    OpSizes{{1, 19, 1, 1, 16}, 16, 1030, 50257}, OpSizes{{9, 600, 1, 1, 8}, 24, 8, 300},
};

// The same branches with fewer tokens, for the emulator.
constexpr std::array kSmallSizes = {
    OpSizes{{1, 176, 2, 1, 16}, 256, 520, 65},
    OpSizes{{3, 11, 3, 1, 6}, 43, 75, 101},
    OpSizes{{1, 1, 1, 1, 2}, 3, 1, 9},
    OpSizes{{1, 9, 6, 2, 40}, 2056, 36, 50},
    OpSizes{{1, 5, 1, 1, 16}, 4100, 8, 5},
    OpSizes{{1, 5, 2, 2, 256}, 1030, 8, 5},
    OpSizes{{1, 2, 2, 1, 8}, kMaxHiddenSize, 4, 7},
    OpSizes{{1, 3, 1, 1, 16}, 16, 1030, 50257},
};

std::vector<std::vector<float>> RunCase(const OpCase& op, Backend& backend, DType dtype) {
  const PreparedOp prepared = op.prepare(backend, dtype);
  prepared.run();
  std::vector<std::vector<float>> outputs;
  for (const Tensor& tensor : prepared.outputs) outputs.push_back(backend.Download(tensor));
  return outputs;
}

class OpParity : public OnEachDevice {
 protected:
  // Each case against the CPU in FP32, which the reference tests tie to transformers.
  static void ExpectParity(const std::vector<OpCase>& cases, DType dtype, bool deterministic,
                           double tolerance) {
    Backend reference(DeviceKind::kCpu), backend(GetParam(), deterministic, /*cpu_threads=*/3);
    for (const OpCase& op : cases) {
      const auto expected = RunCase(op, reference, DType::kF32), actual = RunCase(op, backend, dtype);
      for (size_t output = 0; output < expected.size(); ++output)
        EXPECT_LE(RelativeError(actual[output], expected[output]), tolerance)
            << op.name << ", output " << output;
    }
  }

  static void ExpectParityAtAllSizes(DType dtype, bool deterministic, double tolerance) {
    for (const OpSizes& sizes : IsEmulated() ? std::span<const OpSizes>(kSmallSizes) : kSizes) {
      SCOPED_TRACE(absl::StrFormat("%d tokens of width %d", sizes.shape.tokens(), sizes.hidden));
      ExpectParity(OpCases(sizes), dtype, deterministic, tolerance);
    }
  }
};

// On the CPU, this shows that the number of threads changes no bit.
TEST_P(OpParity, Fp32MatchesTheCpuTwin) {
  ExpectParityAtAllSizes(DType::kF32, false, GetParam() == DeviceKind::kCpu ? 0 : 2e-5);
}

TEST_P(OpParity, Bf16MatchesFp32WithinRounding) { ExpectParityAtAllSizes(DType::kBF16, false, 1e-2); }

// The CPU has no others.
class DeterministicOpParity : public OpParity {};
TEST_P(DeterministicOpParity, Bf16MatchesFp32WithinRounding) {
  ExpectParityAtAllSizes(DType::kBF16, true, 1e-2);
}
INSTANTIATE_TEST_SUITE_P(, DeterministicOpParity, testing::Values(DeviceKind::kCuda), DeviceName);

// More experts than a warp has lanes; groups, with odd sizes and several tiles for an expert; a shared
// expert's gate.
TEST_P(OpParity, ExpertsMatchTheCpuTwin) {
  std::vector<ExpertSizes> all = {{21, 16, 8, {37, 33}},
                                  {70, 67, 35, {6, 2, RouterScore::kSigmoid, true, 2.5, 3, 2}},
                                  {1, 8, 264, {1, 1, RouterScore::kSigmoid}}};
  if (!IsEmulated()) all.push_back({700, 256, 136, {60, 4, RouterScore::kSoftmax, true}});
  for (const ExpertSizes& sizes : all) {
    SCOPED_TRACE(absl::StrFormat("%d experts", sizes.router.experts));
    ExpectParity(ExpertOpCases(sizes), DType::kF32, false, GetParam() == DeviceKind::kCpu ? 0 : 2e-5);
    ExpectParity(ExpertOpCases(sizes), DType::kBF16, false, 1e-2);
  }
}

// Small enough for ThreadSanitizer, with rows that span several warps.
TEST_P(OpParity, AtTinySizes) {
  ExpectParity(OpCases({{1, 5, 2, 1, 16}, 264, 8, 300}), DType::kBF16, false, 1e-2);
  ExpectParity(ExpertOpCases({3, 8, 8, {4, 2, RouterScore::kSigmoid, true, 1, 2, 1}}), DType::kBF16, false,
               1e-2);
}

// A grid has at most 65,535 blocks in y and z. On the emulator this takes over a minute, so it is left to
// tests/slow, and `EmulatorTest` checks the launches alone.
TEST_P(OpParity, PastTheLimitOfAGridsRows) {
  ExpectParity(OpCases({{33000, 2, 1, 1, 16}, 8, 8, 8}), DType::kBF16, false, 1e-2);
}

EP_INSTANTIATE_ON_EACH_DEVICE(OpParity);

}  // namespace
}  // namespace eagerpipe
