#include "runtime/planner/grid_ranking.h"
#include "runtime/planner/memory_advice.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/lowering.h"
#include "scheduler/schedule_csv.h"
#include "tests/support/checks.h"
#include "tests/support/models.h"

namespace eagerpipe {
namespace {

using testing::HasSubstr;

RunSpec LongLlama(int samples, int slices, const std::string& schedule) {
  return {.model = FindPreset("llama-3.1-8b").value(),
          .seq = 131072,
          .micro_batches = samples,
          .slices = slices,
          .pp_size = 8,
          .device = DeviceKind::kCuda,
          .dtype = DType::kBF16,
          .schedule = {schedule}};
}

Prediction PredictOn(const char* gpu, const RunSpec& spec) {
  return PredictRun(spec, {*FindGpuModel(gpu)}, /*explain_misfit=*/true).value();
}

TEST(SlicedSchedules, OneFOneBHasThePublishedOrderAndBubble) {
  EXPECT_EQ(
      ScheduleCsv(OneFOneB({2, 2, 1, 2})),
      "0F0.0,0F0.1,0F1.0,0B0.1,0F1.1,0B0.0,0B1.1,0B1.0\n1F0.0,1F0.1,1B0.1,1F1.0,1B0.0,1F1.1,1B1.1,1B1.0\n");
  for (const int slices : {2, 5}) {
    const Costs costs{std::vector<StageCost>(4)};
    const Plan plan = Lower(OneFOneB({4, 6, 1, slices}), costs, {}).value();
    EXPECT_EQ(Simulate(plan, costs, Rules::kSlots).value().makespan, 3 * (6 * slices + 4 - 1));
    EXPECT_EQ(plan.PoolSize(0, Pool::kSaved), 4 - 1 + slices);
    EXPECT_EQ(plan.PoolSize(0, Pool::kKeyGrads), 1);
  }
}

TEST(SlicedSchedules, SlicesOutOfOrderAreRefused) {
  const auto error_of = [](const char* text) {
    return ErrorOf(CheckCoverage(ParseScheduleCsv(text).value()));
  };
  EXPECT_EQ(error_of("0F0.0,0F0.1,0I0.1,0I0.0,0W0.0,0W0.1"), "");
  EXPECT_THAT(error_of("0F0.1,0F0.0,0B0.1,0B0.0"), HasSubstr("0F0.1 on rank 0 comes before 0F0.0"));
  EXPECT_THAT(error_of("0F0.0,0B0.0,0F0.1,0B0.1"), HasSubstr("0B0.0 on rank 0 comes before 0B0.1"));
  EXPECT_THAT(error_of("0F0.0,0F0.1,0B0.1"), HasSubstr("0B0.0 is missing"));
  for (const char* cell : {"0F0.", "0F.1", "0.F1", "0F0.1.2", "0F0.-1"})
    EXPECT_THAT(ErrorOf(ParseScheduleCsv(cell)), HasSubstr("not a job")) << cell;
}

TEST(SlicedSchedules, WhatCannotBeSlicedIsRefusedWithWhatCan) {
  const auto error_of = [](const RunSpec& spec) {
    return ErrorOf(MakeLayout(spec, *FindGpuModel("h100"), {}));
  };
  EXPECT_THAT(error_of(LongLlama(8, 2, "zb-v")),
              HasSubstr("schedule zb-v cannot take --sequence-slices; fthenb"));
  RunSpec spec = LongLlama(8, 5, "1f1b");
  spec.seq = 96;
  EXPECT_THAT(error_of(spec),
              HasSubstr("does not divide --seq-length 96; choose from 1, 2, 3, 4, 6, 8, 12,"));
  spec.fp8 = true;
  spec.slices = 4;
  EXPECT_THAT(error_of(spec), testing::EndsWith("choose from 1, 2, 3, 6"));
}

TEST(SlicedCosts, TheFitGivesBackALine) {
  const StageCost line{5, 9, 2, 0, 4, 7};
  StageCost fit{0, 0, 0};
  for (int turn = 0; turn < 3; ++turn) {
    for (const JobKind kind : {JobKind::kForward, JobKind::kInputGrad, JobKind::kWeightGrad}) {
      const Job job = Job::AtTurn(0, kind, turn, 3);
      fit.AddToFit(job, line.Of(job, /*merged=*/false));
    }
  }
  EXPECT_THAT(
      (std::array{fit.forward, fit.input_grad, fit.weight_grad, fit.forward_growth, fit.input_grad_growth}),
      testing::Pointwise(testing::DoubleNear(1e-9), std::array{5.0, 9.0, 2.0, 4.0, 7.0}));
}

TEST(SlicedCosts, AttentionGrowsAsItsKeysDo) {
  for (const int window : {0, 100, 700}) {
    const AttentionShape shape{.seq = 1, .window = window, .slices = 1000};
    StageCost keys{0, 0, 0};
    for (int query = 0; query < shape.slices; ++query)
      keys.AddToFit({.slice = query, .slices = shape.slices}, query + 0.5 - shape.FirstKey(query, query));
    EXPECT_NEAR(AttentionGrowth(shape), keys.forward_growth / keys.forward, 0.01) << window;
  }
}

TEST(LongContext, SixteenSlicesHoldAQuarterOfTheActivationsOrLess) {
  const auto activations = [](int slices) {
    RunSpec spec = LongLlama(16, slices, "1f1b");
    spec.layer_split.assign(8, 4);
    return MakeLayout(spec, *FindGpuModel("h100"), {}).value().memory[0][0].activations;
  };
  EXPECT_LE(4 * activations(16), activations(1));
}

TEST(LongContext, LlamaFitsEightCardsOf48GbOnlyInSlices) {
  RunSpec spec = LongLlama(8, 1, "1f1b");
  EXPECT_THAT(ErrorOf(PredictOn("l40s", spec).fits), HasSubstr("--sequence-slices 64"));
  spec.slices = 64;
  spec.recompute = true;
  EXPECT_EQ(ErrorOf(PredictOn("l40s", spec).fits), "");
}

TEST(LongContext, AutoChoosesSlicesThatLeaveLittleBubble) {
  for (const auto& [samples, bubble] : {std::pair(8, 0.1), {1, 0.2}}) {
    RunSpec spec = LongLlama(samples, 1, "auto");
    spec.slices_are_open = true;
    const Prediction prediction = PredictOn("h100", spec);
    EXPECT_EQ(ErrorOf(prediction.fits), "");
    EXPECT_LE(prediction.timeline.bubble, bubble) << prediction.spec->slices << " slices";
    spec.deterministic = true;
    EXPECT_EQ(PredictRun(spec, {*FindGpuModel("h100")}, /*explain_misfit=*/false).value().spec->slices, 1);
  }
}

// At this length attention is most of the forward pass.
TEST(LongContext, KeepingAttentionSavesMostOfTheRecompute) {
  RunSpec spec = LongLlama(8, 1, "1f1b");
  const StagingCosts costs(spec, PredictCosts(spec, *FindGpuModel("h100"), {}));
  const auto block = [&](Recompute mode) {
    return costs.OfLayer(1, mode).total() + costs.OfLayer(2, mode).total();
  };
  const double plain = block(Recompute::kNothing);
  EXPECT_GT(block(Recompute::kAllButAttention), plain);
  EXPECT_LT(block(Recompute::kAllButAttention) - plain, (block(Recompute::kAll) - plain) / 4);
}

}  // namespace
}  // namespace eagerpipe
