// Vendors' kernels that are wrong or missing give way to the next.
#include <cstdlib>
#include <string>

#include "kernels/kernel_choices.h"
#include "tests/support/checks.h"
#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr AttentionShape kShape{2, 200, 2, 1, 16};

class EmulatorsVendors : public testing::Test {
 protected:
  ~EmulatorsVendors() override { Set(""); }

  void Set(const std::string& settings) {
    setenv("EAGERPIPE_EMULATOR", (usual_ + "," + settings).c_str(), 1);
  }

  PathChoice ChoiceWith(const std::string& settings, bool packed, const AttentionShape& shape = kShape) {
    Set(settings);
    return ChooseAttention(*gpu_, {shape, DType::kBF16, packed}).choice;
  }

  std::string usual_ = std::getenv("EAGERPIPE_EMULATOR") ? std::getenv("EAGERPIPE_EMULATOR") : "";
  std::unique_ptr<Device> gpu_ = OpenGpu(0).value();
};

TEST_F(EmulatorsVendors, GarbageInAnyResultIsCaughtAndNamed) {
  for (const auto& [fault, result] : {std::pair("wrong-forward", "output"),
                                      {"wrong-dq", "queries' gradient"},
                                      {"wrong-dk", "keys' gradient"},
                                      {"wrong-dv", "values' gradient"},
                                      {"unwritten-row", "unwritten"}}) {
    const PathChoice choice = ChoiceWith(fault, /*packed=*/false);
    EXPECT_TRUE(choice.is_plain) << fault;
    EXPECT_THAT(choice.passed_over,
                ElementsAre(AllOf(HasSubstr("failed its start-up test"), HasSubstr(result))));
  }
}

TEST_F(EmulatorsVendors, PackedDocumentsGoFromRaggedToTheMaskToThePlainKernel) {
  EXPECT_EQ(ChoiceWith("", true).name, "cuDNN with ragged documents");
  for (const auto& [settings, reason] : {std::pair("no-ragged", "is not offered"),
                                         {"only-ragged,wrong-dk", "keys' gradient"},
                                         {"cudnn-mib=100", "MiB of workspace"}}) {
    const PathChoice choice = ChoiceWith(settings, true);
    EXPECT_EQ(choice.name, "cuDNN with a document mask");
    EXPECT_THAT(choice.passed_over, ElementsAre(HasSubstr(reason)));
  }
  EXPECT_TRUE(ChoiceWith("no-ragged,ignores-documents", true).is_plain);
}

TEST_F(EmulatorsVendors, AWindowThatIsIgnoredIsCaught) {
  AttentionShape shape = kShape;
  for (const int window : {1, 70, 150}) {
    shape.window = window;
    for (const bool packed : {false, true}) {
      EXPECT_THAT(ChoiceWith("", packed, shape).passed_over, IsEmpty()) << window;
      EXPECT_THAT(ChoiceWith("ignores-window", packed, shape).passed_over,
                  testing::Contains(HasSubstr("failed its start-up test")))
          << window << packed;
    }
  }
}

TEST_F(EmulatorsVendors, SlicesThatMistreatEarlierKeysAreCaught) {
  const AttentionShape shape{1, 24, 2, 1, 16, 0, 0, 3};
  for (const bool packed : {false, true}) {
    EXPECT_TRUE(ChoiceWith("ignores-earlier-keys", packed, shape).is_plain);
    EXPECT_THAT(ChoiceWith("wrong-earlier-dk", packed, shape).passed_over,
                testing::Contains(HasSubstr("earlier keys' gradient")));
  }
}

TEST_F(EmulatorsVendors, APathThatTheUserNamesIsNotTried) {
  setenv("EAGERPIPE_SKIP_PATHS", "cuDNN, cudnn with ragged documents", 1);
  const PathChoice choice = ChoiceWith("", /*packed=*/true, {1, 8, 1, 1, 16});
  unsetenv("EAGERPIPE_SKIP_PATHS");
  EXPECT_EQ(choice.name, "cuDNN with a document mask");
  EXPECT_THAT(choice.passed_over, ElementsAre(HasSubstr("EAGERPIPE_SKIP_PATHS names it")));
}

// Only the path that was chosen under that setting rounds coarsely.
TEST_F(EmulatorsVendors, APathChosenWithoutABackwardPassIsTheOneThatRuns) {
  const AttentionShape shape{1, 8, 1, 1, 16};
  Set("coarse-rounding");
  const AttentionChoice choice =
      ChooseAttention(*gpu_, {.shape = shape, .dtype = DType::kBF16, .has_backward = false});
  Set("");
  Backend backend(DeviceKind::kCuda);
  const Tensor workspace =
      backend.Uninitialized(DType::kU8, WorkspaceBytes(DeviceKind::kCuda, choice.problem, 1), 1);
  const auto ops =
      CreateOps(backend.device(), backend.stream(), {.workspace = workspace, .kernels = {{choice}}}).value();
  const AttentionTensors tensors{backend.Random(DType::kBF16, 8, 48), backend.Output(DType::kBF16, 8, 16),
                                 backend.Output(DType::kF32, 1, 8)};
  backend.ops().Attention(tensors, shape);
  const std::vector<float> exact = backend.Download(tensors.out);
  ops->Attention(tensors, shape);
  EXPECT_GT(RelativeError(backend.Download(tensors.out), exact), 0.005);
}

// Each result is off by 1.6%, which is eight times BF16's rounding.
TEST_F(EmulatorsVendors, RoundingIsNeverTakenForGarbage) {
  for (const AttentionShape& shape :
       {AttentionShape{1, 1, 1, 1, 16}, {1, 2, 1, 1, 16}, {5, 7, 1, 1, 16}, kShape}) {
    for (const bool packed : {false, true})
      EXPECT_THAT(ChoiceWith("coarse-rounding", packed, shape).passed_over, IsEmpty()) << shape.seq;
  }
}

TEST_F(EmulatorsVendors, GroupedMatmulsGoFromHoppersToTheGeneralOnesToThePlainKernel) {
  const auto choice_with = [&](const std::string& settings, int64_t width = 8) {
    Set(settings);
    return ChooseGroupedMatmuls(
               *gpu_, {.experts = 5, .hidden = 16, .width = width, .rows = 22, .dtype = DType::kBF16})
        .choice;
  };
  EXPECT_EQ(choice_with("").name, "CUTLASS for Hopper");
  const PathChoice choice = choice_with("wrong-cutlass");
  EXPECT_EQ(choice.name, "CUTLASS");
  EXPECT_THAT(choice.passed_over, ElementsAre(HasSubstr("weight's gradient differs")));
  EXPECT_TRUE(choice_with("no-cutlass").is_plain);
  EXPECT_THAT(choice_with("", /*width=*/6).passed_over, testing::Contains(HasSubstr("multiples of 8")));
}

// With `cublas-loose`, only the last resort is offered, and the stand-in holds us to the alignment we
// promise.
TEST_F(EmulatorsVendors, MatmulsSurviveAlgorithmsThatSkipTilesOrAreMissing) {
  for (const char* settings : {"cublas-skips", "cublas-loose"}) {
    Set(settings);
    Backend backend(DeviceKind::kCuda);
    const Tensor out = backend.Output(DType::kBF16, 2, 3);
    backend.ops().Matmul(out, backend.Upload(DType::kBF16, 2, 1, {1, 2}),
                         backend.Upload(DType::kBF16, 1, 3, {3, 4, 5}), {});
    EXPECT_THAT(backend.Download(out), ElementsAre(3, 4, 5, 6, 8, 10)) << settings;
  }
}

}  // namespace
}  // namespace eagerpipe
