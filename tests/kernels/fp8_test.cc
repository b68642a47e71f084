#include "kernels/cpu/fp8.h"

#include <cmath>

#include "tests/support/checks.h"
#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

using cpu::DecodeFp8;
using cpu::EncodeFp8;

TEST(Fp8Formats, HaveThePublishedLimits) {
  EXPECT_EQ(DecodeFp8(0x7E, Fp8Format::kE4M3), 448);
  EXPECT_EQ(DecodeFp8(0x38, Fp8Format::kE4M3), 1);
  EXPECT_EQ(DecodeFp8(0x81, Fp8Format::kE4M3), -0x1p-9F);
  EXPECT_EQ(DecodeFp8(0x7B, Fp8Format::kE5M2), 57344);
  EXPECT_EQ(DecodeFp8(0x3C, Fp8Format::kE5M2), 1);
  EXPECT_EQ(DecodeFp8(0x01, Fp8Format::kE5M2), 0x1p-16F);
}

TEST(Fp8Formats, RoundToNearestEvenAndSaturate) {
  for (const auto& [format, largest] : {std::pair(Fp8Format::kE4M3, 0x7E), {Fp8Format::kE5M2, 0x7B}}) {
    for (int bits = 0; bits < largest; ++bits) {
      const float middle = (DecodeFp8(bits, format) + DecodeFp8(bits + 1, format)) / 2;
      EXPECT_EQ(EncodeFp8(DecodeFp8(bits, format), format), bits);
      EXPECT_EQ(EncodeFp8(middle, format), bits + bits % 2);
      EXPECT_EQ(EncodeFp8(std::nextafter(middle, 0.0F), format), bits);
      EXPECT_EQ(EncodeFp8(-std::nextafter(middle, INFINITY), format), 0x80 + bits + 1);
    }
    EXPECT_EQ(EncodeFp8(INFINITY, format), largest);
    EXPECT_TRUE(std::isnan(DecodeFp8(EncodeFp8(NAN, format), format)));
  }
}

TEST(Fp8Scales, ArePowersOfTwoThatLeaveRoomAndForgetSlowly) {
  LinearScales scales{.input = {.largest = 3}, .output_grad = {.largest = INFINITY}};
  UpdateScales(scales, true);
  EXPECT_EQ(scales.input.factor, 64);  // 3 x 64 is under half of 448, and 3 x 128 is not
  EXPECT_EQ(scales.input.inverse, 1.0F / 64);
  EXPECT_EQ(scales.output_grad.factor, 1);
  scales.input.largest = 1e-3F;
  UpdateScales(scales, true);
  EXPECT_EQ(scales.input.factor, 64);
  scales.input.largest = 1000;
  UpdateScales(scales, false);
  UpdateScales(scales, true);
  EXPECT_EQ(scales.input.factor, 64);
}

class Fp8Parity : public OnEachDevice {};

// A code may differ by one step where the devices' exponentials round a value differently, so all but the
// plain quantisation are compared as decoded values.
TEST_P(Fp8Parity, EachOperationMatchesTheCpuTwin) {
  for (const OpSizes& sizes : {OpSizes{{1, 16, 1, 1, 16}, 16, 16, 16}, {{3, 48, 2, 1, 16}, 272, 400, 1001}}) {
    Backend reference(DeviceKind::kCpu), backend(GetParam(), false, 3);
    for (const OpCase& op : Fp8OpCases(sizes)) {
      const PreparedOp expected = op.prepare(reference, DType::kBF16),
                       actual = op.prepare(backend, DType::kBF16);
      expected.run();
      actual.run();
      for (size_t i = 0; i < expected.outputs.size(); ++i) {
        std::vector<float> want = reference.Download(expected.outputs[i]),
                           got = backend.Download(actual.outputs[i]);
        if (expected.outputs[i].dtype == DType::kU8) {
          for (auto* codes : {&want, &got}) {
            for (float& code : *codes) code = DecodeFp8(static_cast<uint8_t>(code), expected.format);
          }
        }
        EXPECT_LE(RelativeError(got, want), op.name.starts_with("fp8_quantize") ? 0 : 1e-2)
            << op.name << ", output " << i;
      }
    }
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(Fp8Parity);

}  // namespace
}  // namespace eagerpipe
