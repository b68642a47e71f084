#include "runtime/layout.h"

#include <rapidcheck.h>

#include "models/work.h"
#include "runtime/layer_split.h"
#include "runtime/stage_memory.h"
#include "scheduler/registry.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kGib = int64_t{1} << 30;

RunSpec GpuRun(const std::string& preset, const std::string& schedule, int micro_batches = 16) {
  return {.model = FindPreset(preset).value(),
          .seq = 2048,
          .micro_batches = micro_batches,
          .ranks = 4,
          .device = DeviceKind::kCuda,
          .dtype = DType::kBF16,
          .variants = {{schedule}}};
}

std::vector<MemoryRoom> RoomEach(int64_t bytes) {
  return {{"a", {0}, bytes}, {"b", {1}, bytes}, {"c", {2}, bytes}, {"d", {3}, bytes}};
}

Layout OnH100(const RunSpec& spec, const std::vector<MemoryRoom>& rooms = {}) {
  return MakeLayout(spec, *FindGpuModel("h100"), rooms).value();
}

std::string FitError(const RunSpec& spec, const std::vector<MemoryRoom>& rooms) {
  return ErrorOf(CheckFits(spec, OnH100(spec, rooms), rooms));
}

TEST(Presets, HaveThePublishedParameterCounts) {
  EXPECT_EQ(CountParameters(FindPreset("Llama-2-7B").value()), 6'738'415'616);
  EXPECT_EQ(CountParameters(FindPreset("llama-2-13b").value()), 13'015'864'320);
  EXPECT_EQ(CountParameters(FindPreset("llama-3.1-8b").value()), 8'030'261'248);
  EXPECT_EQ(CountParameters(FindPreset("llama-3-70b").value()), 70'553'706'496);
  EXPECT_EQ(CountParameters(FindPreset("llama-3.2-1b").value()), 1'235'814'400);
  EXPECT_EQ(CountParameters(FindPreset("llama-3.2-3b").value()), 3'212'749'824);
  EXPECT_EQ(CountParameters(FindPreset("smollm2-135m").value()), 134'515'008);
  EXPECT_EQ(CountParameters(FindPreset("mistral-7b").value()), 7'248'023'552);
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-0.5b").value()), 494'032'768);
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-1.5b").value()), 1'543'714'304);
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-3b").value()), 3'085'938'688);
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-7b").value()), 7'615'616'512);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-0.6b").value()), 596'049'920);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-1.7b").value()), 1'720'574'976);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-4b").value()), 4'022'468'096);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-8b").value()), 8'190'735'360);
  EXPECT_EQ(CountParameters(FindPreset("gpt2").value()), 124'439'808);
  EXPECT_EQ(CountParameters(FindPreset("gpt2-medium").value()), 354'823'168);
  EXPECT_EQ(CountParameters(FindPreset("gpt2-large").value()), 774'030'080);
  EXPECT_EQ(CountParameters(FindPreset("gpt2-xl").value()), 1'557'611'200);
}

TEST(Presets, FlopsAreSixPerMatrixParameterPlusCausalAttention) {
  const double matrices = 16.0 * 2048 * (3072 + 2048 + 3 * 8192) + 2048.0 * 128256;
  EXPECT_DOUBLE_EQ(TrainingFlopsPerToken(FindPreset("llama-1b").value(), 512),
                   6 * matrices + 6.0 * 16 * 2048 * 512);
}

TEST(Layout, TheDefaultSplitCountsTheHead) {
  EXPECT_LE(SplitOfCuts(OnH100(GpuRun("llama-1b", "1f1b")).staging.cuts).back(), 2);
  RunSpec spec = GpuRun("llama-1b", "1f1b");
  spec.model.vocabulary = 256;
  EXPECT_THAT(SplitOfCuts(OnH100(spec).staging.cuts), ElementsAre(4, 4, 4, 4));
}

TEST(Layout, ASplitWithTheWrongSumIsRefusedWithBothNumbers) {
  const ModelConfig model = FindPreset("llama-1b").value();
  EXPECT_THAT(ErrorOf(CutsOfSplit({5, 5, 5, 2}, model, 4)),
              HasSubstr("adds up to 17 blocks, but the model has 16"));
  EXPECT_THAT(ErrorOf(CutsOfSplit({8, 8}, model, 4)),
              HasSubstr("has 2 entries, but the pipeline has 4 stages"));
  EXPECT_THAT(CutsOfSplit(ParseLayerSplit("5, 5,4.5,1.5").value(), model, 4).value(),
              ElementsAre(0, 11, 21, 30, 34));
  for (const char* text : {"5,x", "5.25", "-1", "nan", "inf", "5,,5"})
    EXPECT_THAT(ErrorOf(ParseLayerSplit(text)), HasSubstr(text));
}

TEST(Layout, MemoryGrowsWithMicroBatchesOnlyUnderFThenB) {
  for (int rank = 0; rank < 4; ++rank) {
    const auto bytes = [&](const char* schedule, int count) {
      return OnH100(GpuRun("llama-1b", schedule, count)).ArenaBytes(rank);
    };
    EXPECT_EQ(bytes("1f1b", 8), bytes("1f1b", 64));
    EXPECT_EQ(bytes("eager1f1b", 8), bytes("eager1f1b", 64));
    EXPECT_LT(bytes("fthenb", 8), bytes("fthenb", 64));
  }
}

TEST(Layout, ATightLimitMovesLayersOffTheFirstStage) {
  const RunSpec spec = GpuRun("llama-1b", "eager1f1b");
  const int64_t limit = OnH100(spec).ArenaBytes(0) - kGib;
  EXPECT_EQ(FitError(spec, RoomEach(limit)), "");
  EXPECT_LE(OnH100(spec, RoomEach(limit)).ArenaBytes(0), limit);
}

TEST(Layout, AStageThatDoesNotFitIsRefusedWithFlagsThatWould) {
  RunSpec spec = GpuRun("llama-1b", "fthenb");
  EXPECT_THAT(FitError(spec, RoomEach(12 * kGib)),
              AllOf(HasSubstr("stage 0 on rank 0 needs"), HasSubstr("a has room for 12.00 GiB"),
                    HasSubstr("--recompute")));
  EXPECT_THAT(FitError(spec, RoomEach(kGib)), HasSubstr("use more GPUs"));
  EXPECT_THAT(FitError(spec, {{"one GPU", {0, 1, 2, 3}, 40 * kGib}}), HasSubstr("4 ranks together need"));
  spec.recompute = true;
  EXPECT_EQ(FitError(spec, RoomEach(12 * kGib)), "");
}

TEST(AutoLayout, IsNeverSlowerThanANamedScheduleThatFitsAndNeverPassesTheLimit) {
  int cases = 0, gains = 0, mixed_recompute = 0;
  EXPECT_TRUE(rc::check([&](bool tied, bool deterministic) {
    const auto between = [](int low, int high) {
      return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
    };
    RunSpec spec = GpuRun("llama-1b", "auto", between(1, 20));
    spec.model.blocks = between(3, 10);
    spec.model.tied_embeddings = tied;
    spec.deterministic = deterministic;
    spec.micro_batch_size = 4;
    MachineCosts machine{.latency = between(0, 30) / 10.0, .update_per_parameter = between(0, 3) * 1e-8};
    for (StageCost& cost : machine.layers)
      cost = {between(1, 20) / 10.0, between(1, 20) / 10.0, between(2, 20) / 10.0, 0.1};
    const std::vector<MemoryRoom> rooms = RoomEach(between(8, 30) * kGib);
    const Layout found = MakeLayout(spec, machine, rooms).value();
    const bool fits = MostOverfullRoom(found, rooms) == nullptr;
    double best_named = INFINITY;
    for (const std::string& name : ScheduleNames()) {
      for (const bool recompute : {false, true}) {
        spec.variants = {{name}};
        spec.recompute = recompute;
        const Layout named = MakeLayout(spec, machine, rooms).value();
        if (MostOverfullRoom(named, rooms) == nullptr)
          best_named = std::min(best_named, named.Predict(0).step);
      }
    }
    RC_ASSERT(best_named == INFINITY || (fits && found.Predict(0).step <= best_named));
    const auto recomputed = std::count(found.staging.recompute.begin(), found.staging.recompute.end(), true);
    cases += fits ? 1 : 0;
    gains += fits && found.Predict(0).step < 0.99 * best_named ? 1 : 0;
    mixed_recompute += recomputed > 0 && recomputed < found.staging.stages() ? 1 : 0;
  }));
  EXPECT_GT(gains, cases / 2);
  EXPECT_GT(mixed_recompute, 0);
}

TEST(StageMemory, IsCloseAboveWhatARankAllocates) {
  EXPECT_TRUE(rc::check([](bool tied, bool recompute) {
    RunSpec spec =
        GpuRun("smollm2-135m", *rc::gen::element("fthenb", "1f1b", "eager1f1b"), *rc::gen::inRange(1, 20));
    spec.model.tied_embeddings = tied;
    spec.recompute = recompute;
    spec.ranks = *rc::gen::inRange(2, 9);
    spec.seq = *rc::gen::inRange(1, 300);
    const Layout layout = OnH100(spec);
    const StageMemory memory(spec, layout.table);
    for (int stage = 0; stage < spec.ranks; ++stage) {
      const int64_t estimate = memory.Bytes(layout.staging.cuts[stage], layout.staging.cuts[stage + 1],
                                            recompute, SlotsOf(layout.plans)[stage]);
      RC_ASSERT(estimate >= layout.ArenaBytes(stage) && estimate <= layout.ArenaBytes(stage) * 101 / 100);
    }
  }));
}

// Against cuDNN on an H100: milliseconds for 4 x 2,048 tokens and 32 heads, and NVIDIA's 49% of the peak at
// 8,192.
TEST(DeviceModel, AttentionCostsWhatWasMeasured) {
  const auto attention_ms = [](int batch, int seq, int head_dim) {
    RunSpec spec = GpuRun("llama-1b", "1f1b");
    std::tie(spec.micro_batch_size, spec.seq, spec.model.head_dim) = std::tie(batch, seq, head_dim);
    spec.model.hidden = 0;  // which leaves no matmuls
    DeviceModel h100 = *FindGpuModel("h100");
    h100.memory_gb_per_s = INFINITY;
    return PredictCosts(spec, h100, LinkSpeeds()).layers[static_cast<int>(LayerKind::kAttention)];
  };
  EXPECT_NEAR(attention_ms(4, 2048, 128).forward, 0.26, 0.01);
  EXPECT_NEAR(attention_ms(4, 2048, 128).input_grad, 0.99, 0.02);
  EXPECT_NEAR(attention_ms(4, 2048, 64).total(), 0.18 + 0.61, 0.02);
  EXPECT_NEAR(6.0 * 8192 * 8192 * 32 * 128 / attention_ms(1, 8192, 128).total() / 989e9, 0.49, 0.01);
}

TEST(DeviceModel, BlackwellIsKnownByItsDriversNames) {
  for (const auto& [driver_name, name] :
       {std::pair("NVIDIA B200", "b200"), {"NVIDIA GB200", "gb200"}, {"NVIDIA GeForce RTX 5090", "rtx5090"}})
    EXPECT_STREQ(ClosestModel({DeviceKind::kCuda, driver_name}).name, name);
}

}  // namespace
}  // namespace eagerpipe
