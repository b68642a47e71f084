// The emulator and its sanitizers catch what they are there for.
#include <sys/mman.h>

#include <numeric>

#include "kernels/device/arena.h"
#include "kernels/device/cuda_stream.h"
#include "tests/emulator/faulty_kernels.h"
#include "tests/emulator/launch.h"
#include "tests/support/checks.h"
#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

using cuda::KernelFault;

class EmulatorTest : public testing::Test {
 protected:
  EmulatorTest() { testing::GTEST_FLAG(death_test_style) = "threadsafe"; }

  cuda::Context context() { return {NativeStream(backend_.stream())}; }

  std::vector<float> Reversed(KernelFault fault) {
    std::vector<float> values(64);
    std::iota(values.rbegin(), values.rend(), 0);
    const Tensor x = backend_.Upload(DType::kF32, 1, 64, values);
    cuda::ReverseWith(fault, context(), x);
    return backend_.Download(x);
  }

  Backend backend_{DeviceKind::kCuda};
};

TEST_F(EmulatorTest, AMissingBarrierOrUnsetSharedMemoryChangesTheResult) {
  std::vector<float> expected(64);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(Reversed(KernelFault::kNone), expected);
  EXPECT_NE(Reversed(KernelFault::kMissingBarrier), expected);
  EXPECT_THAT(Reversed(KernelFault::kUnsetSharedMemory).back(), testing::IsNan());
}

TEST_F(EmulatorTest, BrokenRulesOfBlocksAndWarpsEndTheProcess) {
  EXPECT_DEATH(Reversed(KernelFault::kDivergentBarrier), "different barriers, in ReverseKernel");
  EXPECT_DEATH(Reversed(KernelFault::kShuffleWithAbsentLane), "a lane that does not take part");
}

TEST_F(EmulatorTest, AGridHasAtMost65535Rows) {
  cuda::LaunchRows(context(), 65535);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  cuda::LaunchRows(context(), 65536);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidConfiguration);
}

// A launch that CUDA would refuse ends the process.
TEST_F(EmulatorTest, EveryOperationLaunchesWithMoreRowsThanThat) {
  const auto launch_all = [&] {
    emulator::run_kernels = false;
    for (const OpCase& op : OpCases({{35000, 2, 1, 1, 2}, 2, 2, 2})) op.prepare(backend_, DType::kF32).run();
    for (const OpCase& op : Fp8OpCases({{35000, 2, 1, 1, 16}, 16, 16, 16}))
      op.prepare(backend_, DType::kBF16).run();
    std::_Exit(0);
  };
  EXPECT_EXIT(launch_all(), testing::ExitedWithCode(0), "");
}

TEST_F(EmulatorTest, ACaptureMayNotWait) {
  EXPECT_DEATH(backend_.stream().Capture([&] { backend_.stream().Synchronize(); }), "during a capture");
}

TEST_F(EmulatorTest, TheHostCannotReadDeviceMemory) {
  if (pkey_alloc(0, 0) < 0) GTEST_SKIP() << "the processor has no protection keys";
  const Tensor x = backend_.Scalar(1);
  EXPECT_DEATH(static_cast<void>(*x.As<volatile float>()), "");
}

// tests/sanitize runs each of these two suites in the program that has its sanitizer.
class UnderAddressSanitizer : public EmulatorTest {};

TEST_F(UnderAddressSanitizer, AReadPastTheEndAndAMisalignedLoadAreCaught) {
  EXPECT_DEATH(Reversed(KernelFault::kReadsPastTheEnd), "AddressSanitizer.*faulty_kernels.cu");
  EXPECT_DEATH(Reversed(KernelFault::kMisalignedLoad), "misaligned address");
}

TEST_F(UnderAddressSanitizer, AnOverrunIntoAnArenasNextTensorIsCaught) {
  Arena arena(backend_.Uninitialized(DType::kU8, 1 << 20, 1).data);
  const Tensor first = arena.Allocate(DType::kF32, 1, 64), second = arena.Allocate(DType::kF32, 1, 64);
  ASSERT_EQ(arena.used(), first.bytes() + second.bytes());
  const auto reverse_first = [&](KernelFault fault) {
    cuda::ReverseWith(fault, context(), first);
    backend_.stream().Synchronize();
  };
  reverse_first(KernelFault::kNone);
  EXPECT_DEATH(reverse_first(KernelFault::kReadsPastTheEnd), "AddressSanitizer");
  EXPECT_DEATH(backend_.stream().Zero(first.Rows(0, 2)), "stays inside its allocation");
}

class UnderThreadSanitizer : public EmulatorTest {};

TEST_F(UnderThreadSanitizer, RacesAreCaught) {
  Reversed(KernelFault::kNone);
  EXPECT_DEATH(Reversed(KernelFault::kLostAtomic), "data race");
  EXPECT_DEATH(Reversed(KernelFault::kMissingBarrier), "data race");
}

}  // namespace
}  // namespace eagerpipe
