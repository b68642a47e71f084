#include "models/layers/tuning.h"
#include "tests/runtime/on_grids.h"

namespace eagerpipe {
namespace {

Training ToSlice(const std::string& family, DeviceKind device) {
  Training training = OfFamily(family, /*tied=*/true, device);
  training.spec.seq = 12;
  training.spec.micro_batches = 2;
  training.steps = 1;
  return training;
}

class Slices : public OnEachDevice {};

TEST_P(Slices, GiveTheSameBitsUnderAnySchedulePipelineSizeAndRecompute) {
  Training training = ToSlice("olmo3", GetParam());
  training.spec.dtype = DType::kBF16;
  training.spec.slices = training.spec.micro_batches = 3;
  const TrainingRecord expected = training.Run();
  int turn = 0;
  for (const std::string& schedule : std::vector<std::string>{"fthenb", "1f1b", "eager1f1b", "zb-h2", "auto",
                                                              RegisterRandomSchedule(2, 1)}) {
    training.spec.schedule = {schedule};
    training.spec.pp_size = 2 + turn / 2;
    training.spec.SetRecompute(kRecomputes[++turn % kRecomputes.size()]);
    EXPECT_EQ(FirstDifference(training.Run(), expected), "") << schedule;
  }
}

TEST_P(Slices, MatchWholeSamplesOnAGridWithExpertsAndUnderLora) {
  for (const bool lora : {false, true}) {
    Training whole = ToSlice(lora ? "qwen3" : "qwen2_moe", GetParam());
    whole.spec.balancing.aux_loss_coeff = 0.1;
    whole.steps = 2;  // adapters start at zero
    if (lora)
      whole.spec.model =
          Tuned(whole.spec.model, {.lora_rank = 2, .lora_alpha = 2, .frozen = {"blocks.0"}}).value();
    Training sliced = OnGrid(whole, {2, 2, 2});
    sliced.spec.slices = 3;
    sliced.spec.SetRecompute(lora ? Recompute::kAllButAttention : Recompute::kNothing);
    ExpectClose(sliced.Run(), whole.Run(), 2e-5);
  }
}

TEST_P(Slices, EvaluateAsWholeSamplesDo) {
  Training training = ToSlice("gpt2", GetParam());
  training.spec.evaluates = true;
  training.spec.trains = false;
  training.spec.micro_batch_size = 2;
  const double expected = training.Run().losses[0];
  training.spec.slices = 4;
  training.spec.pp_size = 3;
  EXPECT_NEAR(training.Run().losses[0], expected, 1e-6);
}

// Keys of an earlier step stay in the cache, past the slice that is being written.
TEST_P(Slices, ForgetAStepThatWasNotFinite) {
  Training training = ToSlice("llama", GetParam());
  SetKeys(training.spec.model, {{"head_dim", 8}});
  training.spec.dtype = DType::kBF16;
  training.spec.slices = 3;
  training.steps = 2;
  std::vector<float> weights;
  training.before_step = [&](int step, Trainer& trainer) {
    const Tensor embedding = trainer.parameters().held()[0].own.master;
    if (step == 0) weights = trainer.host_copier().Download(embedding);
    trainer.host_copier().Upload(embedding, step == 0 ? std::vector<float>(weights.size(), NAN) : weights);
    trainer.StateWasLoaded(0, /*has_scales=*/false);
  };
  EXPECT_THAT(training.Run().skipped, testing::ElementsAre(true, false));
}

TEST_P(Slices, KeepingAttentionChangesNoBitOfWholeSamples) {
  Training training = ToSlice("gemma3_text", GetParam());
  const TrainingRecord expected = training.Run();
  training.spec.SetRecompute(Recompute::kAllButAttention);
  training.spec.pp_size = 2;
  EXPECT_EQ(FirstDifference(training.Run(), expected), "");
}

EP_INSTANTIATE_ON_EACH_DEVICE(Slices);

}  // namespace
}  // namespace eagerpipe
