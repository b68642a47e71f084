#include "kernels/ops.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

class VendorPaths : public OnEachDevice {};

// The parity tests pass on whichever path is taken, so this is what shows that cuDNN's are right. A GPU may
// lack one, but Hopper has them all.
TEST_P(VendorPaths, NoneThatIsOfferedFailsItsStartUpTest) {
  const std::unique_ptr<Device> gpu = OpenGpu(0).value();
  const bool has_all = IsEmulated() || testing::Value(gpu->info().name, testing::ContainsRegex("H[12]00"));
  std::vector<AttentionShape> shapes = {
      {2, 256, 4, 2, 16}, {1, 256, 2, 1, 16, 100, 0.2F}, {2, 24, 2, 1, 16, 0, 0, 3}};
  if (!IsEmulated())
    shapes = {{1, 8192, 32, 8, 128},
              {4, 1000, 12, 12, 64},
              {2, 4096, 8, 4, 128, 1024, 0.1F},
              {1, 2048, 32, 8, 128, 0, 0, 16},
              {2, 1000, 8, 4, 64, 1024, 0, 4}};
  for (const AttentionShape& shape : shapes) {
    for (const auto& [packed, deterministic] : {std::pair(false, false), {true, false}, {true, true}}) {
      const AttentionProblem problem{shape, DType::kBF16, packed, deterministic};
      const AttentionChoice taken = ChooseAttention(*gpu, problem);
      SCOPED_TRACE(taken.choice.name + " at " + std::to_string(shape.seq) + " tokens");
      EXPECT_THAT(taken.choice.passed_over, Each(testing::HasSubstr("is not offered")));
      if (!has_all) continue;
      EXPECT_THAT(taken.choice.passed_over, testing::IsEmpty());
      EXPECT_LE(taken.workspace_bytes, WorkspaceBytes(DeviceKind::kCuda, problem, 1))
          << "which `plan` predicts";
    }
  }
}

TEST_P(VendorPaths, CutlassPassesItsStartUpTest) {
  const std::unique_ptr<Device> gpu = OpenGpu(0).value();
  std::vector<ExpertsProblem> problems = {{5, 24, 8, 30, DType::kBF16}};
  if (!IsEmulated())  // Qwen3-30B-A3B and Mixtral, at 4,096 tokens
    problems.insert(problems.end(),
                    {{128, 2048, 768, 32768, DType::kBF16}, {8, 4096, 14336, 8192, DType::kBF16}});
  for (const ExpertsProblem& problem : problems)
    EXPECT_THAT(ChooseGroupedMatmuls(*gpu, problem).choice.passed_over, testing::IsEmpty())
        << problem.experts;
}

INSTANTIATE_TEST_SUITE_P(, VendorPaths, testing::Values(DeviceKind::kCuda), DeviceName);

}  // namespace
}  // namespace eagerpipe
