#include "models/layers/tuning.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/runtime/on_grids.h"

namespace eagerpipe {
namespace {

Training WithTuning(Training training, const Tuning& tuning) {
  training.spec.model = Tuned(training.spec.model, tuning).value();
  return training;
}

// B starts at zero, which would leave A without a gradient in the first step.
Training WithLora(Training training, const std::vector<std::string>& targets = {}, int rank = 3) {
  training.options.load_adapters = [](const Parameters& parameters, HostCopier& copier) {
    for (const Parameter& parameter : parameters.owned()) {
      for (const LocalRegion& local : parameter.own_regions) {
        const Numbering numbering = NumberingOf(*parameter.spec, local.region);
        copier.Upload(local.In(parameter.own.master), [&](int64_t first, std::span<float> values) {
          for (float& value : values)
            value = 0.2F * StandardNormal(parameter.index, numbering.Of(first++, local.region.cols));
        });
      }
    }
    return absl::OkStatus();
  };
  return WithTuning(std::move(training), {.lora_rank = rank, .lora_alpha = 5, .lora_targets = targets});
}

class Tunings : public OnEachDevice {};

TEST_P(Tunings, FreezingLeavesTheOtherGradientsAsTheyWere) {
  const std::vector<std::vector<std::string>> choices = {{"embedding", "blocks.0", "blocks.1.attention"},
                                                         {"*norm*", "head.out"},
                                                         {"blocks"},
                                                         {"embedding", "blocks"},
                                                         {"*.qkv", "*.down"},
                                                         {"blocks.*.mlp", "blocks.2.attention.out"}};
  bool tied = false;
  for (const char* family : {"gpt2", "gemma3_text", "olmo3"}) {
    Training whole = OfFamily(family, tied = !tied, GetParam());
    whole.steps = 1;
    whole.spec.micro_batches = 2;
    const TrainingRecord expected = whole.Run();
    for (const std::vector<std::string>& frozen : choices) {
      SCOPED_TRACE(absl::StrCat(family, " without ", absl::StrJoin(frozen, ",")));
      Training training = OnGrid(WithTuning(whole, {.frozen = frozen}), {1, 2, frozen.size() == 2 ? 2 : 1});
      training.spec.schedule = {"zb-h1"};
      const TrainingRecord record = training.Run();
      EXPECT_NEAR(record.losses[0], expected.losses[0], 1e-5);
      EXPECT_THAT(record.first_gradients.size(),
                  testing::AllOf(testing::Gt(0), testing::Lt(expected.first_gradients.size())));
      for (const auto& [name, values] : record.first_gradients)
        EXPECT_LE(RelativeError(values, expected.first_gradients.at(name)), 1e-5) << name;
    }
  }
}

TEST_P(Tunings, NewAdaptersChangeNoLossAndOnlyBHasAGradient) {
  Training whole = OfFamily("llama", true, GetParam());
  whole.steps = 1;
  const Training alone = WithTuning(whole, {.lora_rank = 4, .lora_alpha = 8});
  const TrainingRecord record = alone.Run();
  EXPECT_EQ(record.losses, whole.Run().losses);
  ASSERT_EQ(record.first_gradients.size(), 3 * 7 * 2);
  for (const auto& [name, values] : record.first_gradients)
    EXPECT_EQ(std::ranges::count(values, 0) == std::ssize(values), name.ends_with("lora_A.weight")) << name;
  const auto [least, most] =
      std::ranges::minmax(record.initial_weights.at("model.layers.1.mlp.down_proj.lora_A.weight"));
  EXPECT_NEAR(least * std::sqrt(46), -0.975, 0.025);
  EXPECT_NEAR(most * std::sqrt(46), 0.975, 0.025);
  ExpectClose(OnGrid(alone, {2, 2, 2}).Run(), record, 1e-5);
}

TEST_P(Tunings, LoraOnAGridMatchesOneRankInEveryFamily) {
  bool tied = false;
  for (const std::string& family : TextModelTypes()) {
    SCOPED_TRACE(family);
    Training alone = WithLora(OfFamily(family, tied = !tied, GetParam()));
    alone.spec.micro_batches = 4;
    alone.spec.deterministic = false;
    alone.steps = 1;
    Training training = OnGrid(alone, {2, 2, 2});
    training.spec.recompute = tied;
    training.spec.schedule = {"zb-v"};
    ExpectClose(training.Run(), alone.Run(), 1e-5);
  }
}

TEST_P(Tunings, NoScheduleChangesABitOfLora) {
  for (const std::vector<std::string>& targets :
       {std::vector<std::string>{}, {"blocks.2.*.down", "layers.2.*.v_proj"}}) {
    Training training = WithLora(OfFamily("qwen3", true, GetParam()), targets);
    training.spec.dtype = DType::kBF16;
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = 3;
    for (const char* schedule : {"eager1f1b", "interleaved", "zb-h2", "auto"}) {
      training.spec.schedule = {schedule};
      training.spec.recompute = !training.spec.recompute;
      EXPECT_EQ(FirstDifference(training.Run(), expected), "") << schedule;
    }
  }
}

TEST_P(Tunings, LoraInBf16AndFp8MatchesFp32WithinRounding) {
  Training training = OfFamily("llama", true, GetParam());
  SetKeys(training.spec.model, {{"hidden_size", 32}, {"intermediate_size", 32}});
  training.spec.seq = 32;
  training.spec.micro_batches = 2;
  training = WithLora(training);
  const TrainingRecord expected = training.Run();
  training = OnGrid(training, {1, 2, 2});
  training.spec.dtype = DType::kBF16;
  ExpectClose(training.Run(), expected, 0.08);
  training.spec.fp8 = true;
  ExpectClose(training.Run(), expected, 0.5);
}

TEST_P(Tunings, ARunThatOnlyEvaluatesHasTheLossOfOneThatTrains) {
  Training training = OnGrid(OfFamily("gemma3_text", true, GetParam()), {2, 2, 1});
  training.spec.dtype = DType::kBF16;
  training.steps = 1;
  const double expected = training.Run().losses[0];
  training.spec.evaluates = true;
  training.spec.trains = false;
  EXPECT_EQ(training.Run().losses[0], expected);
}

EP_INSTANTIATE_ON_EACH_DEVICE(Tunings);

MemoryUse MemoryOf(const RunSpec& spec) {
  return MakeLayout(spec, *FindGpuModel("h100"), {}).value().memory[0][0];
}

TEST(FrozenWeights, TakeTwoBytesAndKeepLessForTheBackwardPass) {
  RunSpec spec{.model = *FindPreset("llama-3.1-8b"),
               .seq = 2048,
               .micro_batches = 4,
               .device = DeviceKind::kCuda,
               .dtype = DType::kBF16};
  spec.schedule = {"1f1b"};
  const MemoryUse whole = MemoryOf(spec);
  spec.model = Tuned(spec.model, {.lora_rank = 16, .lora_alpha = 16}).value();
  // By hand: each adapter has 16 (in + out), and PEFT counts the same.
  const int64_t adapters = int64_t{32} * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432), frozen = 8'030'261'248;
  ASSERT_EQ(CountTrainedParameters(spec.model), adapters);
  const MemoryUse lora = MemoryOf(spec);
  EXPECT_NEAR(lora.weights + lora.optimizer, 2 * frozen + 18 * adapters, 1 << 20);
  spec.model = Tuned(spec.model, {.frozen = {"embedding", "blocks.?", "blocks.1?", "blocks.2?"}}).value();
  EXPECT_LT(MemoryOf(spec).activations, whole.activations / 5);  // two blocks, and the residual stream
  spec.model = Untuned(spec.model);
  spec.evaluates = true;
  spec.trains = false;
  const MemoryUse evaluation = MemoryOf(spec);
  EXPECT_NEAR(evaluation.weights + evaluation.optimizer, 2 * frozen, 1 << 20);
}

}  // namespace

}  // namespace eagerpipe
