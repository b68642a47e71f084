#include <rapidcheck.h>

#include <numeric>

#include "scheduler/builtin_schedules.h"
#include "scheduler/greedy.h"
#include "scheduler/registry.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

using testing::Each;
using testing::ElementsAre;

class EqualsOneRank : public OnEachDevice {
 protected:
  static Training Base(DType dtype, bool tied) {
    Training training(GetParam());
    training.spec.dtype = dtype;
    training.spec.model.tied_embeddings = tied;
    return training;
  }
};

TEST_P(EqualsOneRank, UnderEveryScheduleOverlapAndRankCount) {
  for (const auto& [dtype, tied] : {std::pair(DType::kF32, false), {DType::kBF16, true}}) {
    Training training = Base(dtype, tied);
    for (const char* schedule : {"fthenb", "1f1b", "eager1f1b"}) {
      for (const bool overlap : {false, true}) training.spec.more_schedules.push_back({schedule, overlap});
    }
    training.steps = 14;  // a schedule a step, as in a benchmark
    Training base = training;
    base.spec.more_schedules.clear();
    const TrainingRecord expected = base.Run();
    for (training.spec.pp_size = 1; training.spec.pp_size <= 4; ++training.spec.pp_size) {
      EXPECT_EQ(FirstDifference(training.Run(), expected), "") << training.spec.pp_size << " ranks";
    }
  }
}

TEST_P(EqualsOneRank, WithFewerMicroBatchesThanRanks) {
  Training training = Base(DType::kF32, true);
  for (training.spec.micro_batches = 1; training.spec.micro_batches <= 3; ++training.spec.micro_batches) {
    training.spec.pp_size = 1;
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = 4;
    for (const char* schedule : {"fthenb", "1f1b", "eager1f1b"}) {
      training.spec.schedule = {schedule};
      EXPECT_EQ(FirstDifference(training.Run(), expected), "")
          << schedule << " " << training.spec.micro_batches;
    }
  }
}

TEST_P(EqualsOneRank, UnderZeroBubbleInterleavedAndAutoSchedules) {
  Training training = Base(DType::kBF16, true);
  for (const int micro_batches : {2, 7}) {
    training.spec.micro_batches = micro_batches;
    const TrainingRecord expected = training.Run();
    for (const char* schedule : {"interleaved", "zb-h1", "zb-h2", "zb-v", "auto"}) {
      for (const bool recompute : {false, true}) {
        Training pipelined = training;
        pipelined.spec.pp_size = 3;
        pipelined.spec.recompute = recompute;
        pipelined.spec.schedule = {schedule};
        EXPECT_EQ(FirstDifference(pipelined.Run(), expected), "") << schedule << micro_batches << recompute;
      }
    }
  }
}

// One matmul over several micro-batches adds in another order, and nothing else may differ.
TEST_P(EqualsOneRank, WithinRoundingWhenWeightGradientsShareAMatmul) {
  for (const bool fp8 : {false, true}) {
    Training training = Base(fp8 ? DType::kBF16 : DType::kF32, true);
    SetKeys(training.spec.model, {{"hidden_size", 16}, {"intermediate_size", 16}});
    training.spec.seq = 16;
    training.spec.fp8 = fp8;
    training.spec.micro_batches = 11;
    const TrainingRecord expected = training.Run();
    const Schedule schedule =
        ScheduleGreedily({VPlacement(2, 2), 11, {8, 8, 4, 4}, true, 4}, {std::vector<StageCost>(4)}).schedule;
    training.spec.pp_size = 2;
    training.spec.schedule = {.given = schedule};
    EXPECT_EQ(FirstDifference(training.Run(), expected), "");
    training.spec.deterministic = false;
    const TrainingRecord merged = training.Run();
    for (const auto& [name, values] : expected.first_gradients)
      EXPECT_LT(RelativeError(merged.first_gradients.at(name), values), fp8 ? 1e-3 : 1e-5) << name;
    EXPECT_THAT(MakeLayout(training.spec, ClosestModel(DeviceInfo()), {}).value().plans[0].ranks[1].jobs,
                testing::Contains(testing::Field(&PlannedJob::merged, 4)));
  }
}

TEST_P(EqualsOneRank, WithHeadOnlyEmptyAndHalfBlockStagesAndRecompute) {
  Training training = Base(DType::kBF16, false);
  const TrainingRecord expected = training.Run();
  training.spec.pp_size = 4;
  for (const std::vector<double>& split : {std::vector{1.0, 1.0, 1.0, 0.0}, {0, 0, 0, 3}, {0.5, 0, 2, 0.5}}) {
    training.spec.layer_split = split;
    for (const bool recompute : {false, true}) {
      training.spec.recompute = recompute;
      EXPECT_EQ(FirstDifference(training.Run(), expected), "") << testing::PrintToString(split) << recompute;
    }
  }
}

TEST_P(EqualsOneRank, InEveryFamilyWithDeferredWeightGradientsAndWithRecompute) {
  for (const std::string& family : TextModelTypes()) {
    Training training = Base(DType::kBF16, true);
    training.spec.model = SmallModel(family);
    training.spec.micro_batches = 3;
    training.steps = 1;
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = 2;
    training.spec.schedule = {"zb-v"};
    for (const bool recompute : {false, true}) {
      training.spec.recompute = recompute;
      EXPECT_EQ(FirstDifference(training.Run(), expected), "") << family << recompute;
    }
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(EqualsOneRank);

TEST(AnySchedule, EqualsOneRankAtAnySize) {
  EXPECT_TRUE(rc::check([](uint8_t seed, bool overlap, bool tied, bool recompute, bool bf16) {
    Training training;
    training.spec.dtype = bf16 ? DType::kBF16 : DType::kF32;
    training.spec.model.tied_embeddings = tied;
    SetKeys(training.spec.model, {{"num_hidden_layers", *rc::gen::inRange(1, 6)}});
    training.spec.seq = *rc::gen::inRange(1, 20);
    training.spec.micro_batch_size = *rc::gen::inRange(1, 3);
    training.spec.micro_batches = *rc::gen::inRange(1, 12);
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = *rc::gen::inRange(1, 9);
    training.spec.recompute = recompute;
    training.spec.schedule = {RegisterRandomSchedule(*rc::gen::inRange(1, 4), seed), overlap};
    RC_ASSERT(FirstDifference(training.Run(), expected) == "");
  }));
}

class Overflow : public OnEachDevice {};

// Step 2 sees a NaN in one stage. Its other steps must equal a run that never had that step.
TEST_P(Overflow, InOneStageMakesAllSkipAndLeavesStateUnchanged) {
  Training training(GetParam());
  training.spec.pp_size = 3;
  training.fill = [](int /*step*/, int64_t /*first_sample*/, Batch& batch) {
    for (int64_t sample = 0; sample < batch.samples(); ++sample) {
      std::iota(batch.Tokens(sample).begin(), batch.Tokens(sample).end(), sample);
      std::iota(batch.Targets(sample).begin(), batch.Targets(sample).end(), sample + 1);
    }
  };
  const TrainingRecord expected = training.Run();

  training.steps = 3;
  float saved = 0;
  training.before_step = [&](int step, Trainer& trainer) {
    for (const Parameter& parameter : trainer.parameters().owned()) {
      if (parameter.spec->name != "blocks.1.mlp.down" || step == 0) continue;
      const Tensor element{parameter.own.master.data, DType::kF32, 1, 1};
      if (step == 1) saved = trainer.host_copier().Download(element)[0];
      trainer.host_copier().Upload(
          element, [&](int64_t, std::span<float> values) { values[0] = step == 1 ? NAN : saved; });
    }
  };
  const TrainingRecord record = training.Run();
  EXPECT_THAT(record.skipped, ElementsAre(false, true, false));
  EXPECT_EQ(record.losses[2], expected.losses[1]);
  EXPECT_TRUE(record.final_weights == expected.final_weights);
}

EP_INSTANTIATE_ON_EACH_DEVICE(Overflow);

TEST(Masking, AStepWithNoTargetsHasZeroLossAndGradient) {
  Training training;
  training.fill = [](int /*step*/, int64_t /*first_sample*/, Batch& batch) {
    for (int64_t sample = 0; sample < batch.samples(); ++sample)
      std::ranges::fill(batch.Targets(sample), kMaskedTarget);
  };
  const TrainingRecord record = training.Run();
  EXPECT_THAT(record.losses, Each(0));
  EXPECT_THAT(record.norms, Each(0));
}

}  // namespace
}  // namespace eagerpipe
