#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kernels/device/gpu.h"

namespace eagerpipe {

// The message of a Status or StatusOr; "" if it is OK.
inline std::string ErrorOf(const absl::Status& status) { return std::string(status.message()); }

template <typename Value>
std::string ErrorOf(const absl::StatusOr<Value>& result) {
  return ErrorOf(result.status());
}

// |actual - expected| / |expected| in the 2-norm. NaN, which fails every comparison, if the sizes differ.
inline double RelativeError(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.size() != expected.size()) return NAN;
  double error = 0, norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

// Whether this program is linked with tests/emulator.
inline bool GpusAreEmulated() {
  static const bool emulated = CountGpus().value() > 0 && OpenGpu(0).value()->info().name == "Emulated GPU";
  return emulated;
}

// A suite that runs as .../Cpu, and as .../Gpu or .../EmulatedGpu. An unusable GPU is a failure.
class OnEachDevice : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda && CountGpus().value() == 0) GTEST_SKIP() << "needs a real GPU";
  }

  // Tests then keep to small sizes.
  static bool IsEmulated() { return GetParam() == DeviceKind::kCuda && GpusAreEmulated(); }
};

inline std::string DeviceName(const testing::TestParamInfo<DeviceKind>& test) {
  return test.param == DeviceKind::kCpu ? "Cpu" : GpusAreEmulated() ? "EmulatedGpu" : "Gpu";
}

#define EP_INSTANTIATE_ON_EACH_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), DeviceName)

}  // namespace eagerpipe
