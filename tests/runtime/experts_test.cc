#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "models/families/registry.h"
#include "models/layers/tuning.h"
#include "models/layers/work.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/greedy.h"
#include "tests/runtime/on_grids.h"

namespace eagerpipe {
namespace {

using testing::Each;

// Qwen2's has a gated shared expert; GLM's has groups, a bias and an ungated one.
Training WithExperts(const std::string& family, DeviceKind device) {
  Training training = OfFamily(family, /*tied=*/false, device);
  SetKeys(training.spec.model,
          {{"num_hidden_layers", 2}, {"mlp_only_layers", nullptr}, {"first_k_dense_replace", 0}});
  training.spec.balancing = {0.1, family == "glm4_moe" ? 0.02 : 0};
  training.spec.micro_batches = 4;
  return training;
}

class Experts : public OnEachDevice {};

TEST_P(Experts, GiveTheSameBitsUnderAnyScheduleAndPipelineSize) {
  Training training = WithExperts("glm4_moe", GetParam());
  training.spec.dtype = DType::kBF16;
  const TrainingRecord expected = training.Run();
  EXPECT_NE(expected.final_weights.at("model.layers.1.mlp.gate.e_score_correction_bias")[0], 0);
  int turn = 0;
  for (const std::string& schedule :
       std::vector<std::string>{"fthenb", "1f1b", "zb-v", "auto", RegisterRandomSchedule(2, 1)}) {
    training.spec.schedule = {schedule};
    training.spec.pp_size = 2 + turn % 3;
    training.spec.recompute = ++turn % 2 == 0;
    EXPECT_EQ(FirstDifference(training.Run(), expected), "") << schedule;
  }
}

TEST_P(Experts, ShareOneMatmulAmongDeferredWeightGradients) {
  Training alone = WithExperts("qwen2_moe", GetParam());
  alone.spec.micro_batches = 7;
  alone.steps = 1;
  Training merged = OnGrid(alone, {1, 2, 2});
  merged.spec.deterministic = false;
  merged.spec.schedule = {
      .given = ScheduleGreedily({VPlacement(2, 2), 7, {8, 8, 4, 4}, true, 4}, {std::vector<StageCost>(4)})
                   .schedule};
  EXPECT_THAT(MakeLayout(merged.spec, ClosestModel(DeviceInfo()), {}).value().plans[0].ranks[1].jobs,
              testing::Contains(testing::Field(&PlannedJob::merged, 4)));
  ExpectClose(merged.Run(), alone.Run(), 1e-5);
}

// Whatever trains gets the gradient that it gets when everything does.
TEST_P(Experts, MayBeFrozenInAnyPart) {
  Training whole = WithExperts("qwen2_moe", GetParam());
  whole.steps = 1;
  const TrainingRecord expected = whole.Run();
  for (const std::vector<std::string>& frozen : std::vector<std::vector<std::string>>{
           {"experts", "shared"},
           {"experts.down", "router"},
           {"embedding", "blocks.0.attention", "blocks.0.moe.norm", "experts.gate_up"}}) {
    Training training = whole;
    training.spec.model = Tuned(whole.spec.model, {.frozen = frozen}).value();
    const TrainingRecord record = training.Run();
    EXPECT_LT(record.first_gradients.size(), expected.first_gradients.size());
    for (const auto& [name, values] : record.first_gradients)
      EXPECT_EQ(values, expected.first_gradients.at(name)) << name;
  }
}

TEST_P(Experts, StayInBf16WhileTheRestIsInFp8) {
  Training training = WithExperts("qwen2_moe", GetParam());
  SetKeys(training.spec.model,
          {{"hidden_size", 16}, {"shared_expert_intermediate_size", 16}, {"num_experts_per_tok", 6}});
  training.spec.seq = 16;
  training.spec.dtype = DType::kBF16;
  training.steps = 1;
  const TrainingRecord expected = training.Run();
  training.spec.fp8 = true;
  const TrainingRecord record = training.Run();
  EXPECT_NEAR(record.losses[0], expected.losses[0], 0.02);
  EXPECT_NEAR(record.norms[0] / expected.norms[0], 1, 0.1);
  // A pass that is redone for its scales counts once.
  EXPECT_THAT(record.expert_loads[0][0], Each(training.spec.tokens_per_step()));
}

// NaN logits must still choose experts that exist, and the skipped step must move no bias.
TEST_P(Experts, SurviveARouterFullOfNan) {
  Training training = WithExperts("glm4_moe", GetParam());
  training.steps = 1;
  training.before_step = [](int /*step*/, Trainer& trainer) {
    trainer.ops().FillNormal(trainer.parameters().Get(2, "router").weight, 0, NAN, 0);
  };
  const TrainingRecord record = training.Run();
  EXPECT_TRUE(record.skipped[0]);
  for (const std::vector<int64_t>& counts : record.expert_loads[0])
    EXPECT_EQ(std::accumulate(counts.begin(), counts.end(), int64_t{0}), 2 * training.spec.tokens_per_step());
  EXPECT_THAT(record.final_weights.at("model.layers.1.mlp.gate.e_score_correction_bias"), Each(0));
}

EP_INSTANTIATE_ON_EACH_DEVICE(Experts);

// With a router of zeros every probability is 1 / experts, so each layer's loss is its coefficient.
TEST(AuxLoss, IsItsCoefficientUnderAnEvenRouterAndZeroOnPadding) {
  Training training = WithExperts("mixtral", DeviceKind::kCpu);
  training.spec.model.init_stddev = 0;
  training.fill = [](int step, int64_t /*first_sample*/, Batch& batch) {
    for (int64_t sample = 0; sample < step * batch.samples(); ++sample)
      std::ranges::fill(batch.Targets(sample), kPaddingTarget);
  };
  const TrainingRecord record = training.Run();
  EXPECT_NEAR(record.aux_losses[0], 2 * 0.1, 1e-7);
  EXPECT_EQ(record.aux_losses[1], 0);
  EXPECT_EQ(record.norms[1], 0);
}

TEST(Mfu, CountsTheActiveParameters) {
  const ModelConfig model = FindPreset("qwen3-30b-a3b").value();
  const double blocks = 48, hidden = 2048, seq = 4096;
  const double matrices = blocks * hidden * (2 * (32 + 4) * 128 + 128 + 8 * 3 * 768) + hidden * 151936;
  EXPECT_DOUBLE_EQ(TrainingFlopsPerToken(model, 4096), 6 * matrices + 6 * blocks * seq * 32 * 128);
  EXPECT_NEAR(static_cast<double>(CountActiveParameters(model)), 3.3e9, 0.06e9);
}

}  // namespace

}  // namespace eagerpipe
