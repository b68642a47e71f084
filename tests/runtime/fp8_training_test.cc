#include "models/families/family.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

class Fp8Training : public OnEachDevice {
 protected:
  static Training InFp8(const std::string& family) {
    Training training(GetParam());
    training.spec.model = SmallModel(family);
    SetKeys(training.spec.model,
            With(Sizes(67, 32, 2, 2, 2, 48, 16), {{"head_dim", 16},
                                                  {"n_inner", 48},
                                                  {"attention_bias", false},
                                                  {"use_sliding_window", false},
                                                  {"tie_word_embeddings", family != "llama"},
                                                  {"initializer_range", 0.1}}));
    training.spec.seq = 16;
    training.spec.dtype = DType::kBF16;
    training.spec.fp8 = true;
    training.steps = 3;
    return training;
  }
};

// Gradients this small flush to zero without their scales, which the first step must already have.
TEST_P(Fp8Training, GradientsMatchFp32WithinRounding) {
  for (const std::string family : {"llama", "qwen3", "gpt2", "gemma3_text", "granite"}) {
    Training training = InFp8(family);
    training.spec.model.init_stddev = 1e-3;
    SetKeys(training.spec.model, {{"rms_norm_eps", 1e-12}, {"layer_norm_epsilon", 1e-12}});
    const TrainingRecord record = training.Run();
    training.spec.fp8 = false;
    training.spec.dtype = DType::kF32;
    const TrainingRecord expected = training.Run();
    EXPECT_NEAR(record.losses[0], expected.losses[0], 1e-2);
    for (const auto& [name, values] : expected.first_gradients) {
      const double error = RelativeError(record.first_gradients.at(name), values);
      EXPECT_LT(error, family == "gemma3_text" ? 0.3 : 0.25) << name;  // post-norms amplify the rounding
      EXPECT_GT(error, 0.01) << name << " shows no FP8 rounding";
    }
  }
}

TEST_P(Fp8Training, EqualsOneRankUnderAnySchedule) {
  for (const std::string family : {"llama", "gpt2", "olmo3"}) {
    Training training = InFp8(family);
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = 3;
    training.spec.schedule = {RegisterRandomSchedule(2, 3)};
    training.spec.evaluates = true;
    training.before_step = [](int step, Trainer& trainer) {
      if (step > 0) trainer.Evaluate("");  // which must leave no trace in the scales
    };
    for (const bool recompute : {false, true}) {
      training.spec.recompute = recompute;
      EXPECT_EQ(FirstDifference(training.Run(), expected), "");
    }
  }
}

TEST_P(Fp8Training, SlicesMatchWholeSamplesWithinRounding) {
  Training training = InFp8("llama");
  training.spec.seq = 32;
  training.spec.micro_batches = 2;
  training.steps = 1;
  const TrainingRecord expected = training.Run();
  training.spec.slices = training.spec.pp_size = 2;
  training.spec.SetRecompute(Recompute::kAllButAttention);
  const TrainingRecord record = training.Run();
  EXPECT_NEAR(record.losses[0], expected.losses[0], 1e-2);
  for (const auto& [name, values] : expected.first_gradients)
    EXPECT_LT(RelativeError(record.first_gradients.at(name), values), 0.1) << name;
}

TEST_P(Fp8Training, AGridMatchesOneRankWithinRounding) {
  Training training = InFp8("gpt2");
  SetKeys(training.spec.model, {{"intermediate_size", 64}, {"n_inner", 64}});
  const TrainingRecord expected = training.Run();
  training.spec.dp_size = training.spec.tp_size = 2;
  training.spec.micro_batches /= 2;
  const TrainingRecord record = training.Run();
  EXPECT_NEAR(record.losses.back(), expected.losses.back(), 0.02);
  for (const auto& [name, values] : expected.first_gradients)
    EXPECT_LT(RelativeError(record.first_gradients.at(name), values), 0.25) << name;

  training.spec.pp_size = 2;
  training.spec.schedule = {"zb-v"};
  EXPECT_EQ(FirstDifference(training.Run(), record), "");
}

// The last step's gradients are 512 times those that its scales were found on.
TEST_P(Fp8Training, AStepWithFarFewerTargetsDoesNotSaturate) {
  Training training = InFp8("llama");
  training.spec.micro_batches = 32;
  training.steps = 2;
  training.learning_rate = 0;
  training.fill = [](int step, int64_t /*first_sample*/, Batch& batch) {
    for (int64_t sample = 0; sample < batch.samples() && step == 1; ++sample)
      std::ranges::fill(batch.Targets(sample).subspan(sample == 0 ? 1 : 0), kMaskedTarget);
  };
  const double norm = training.Run().norms[1];
  training.spec.fp8 = false;
  EXPECT_NEAR(norm / training.Run().norms[1], 1, 0.15);
}

EP_INSTANTIATE_ON_EACH_DEVICE(Fp8Training);

}  // namespace
}  // namespace eagerpipe
