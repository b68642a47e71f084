#include "runtime/planner/layout.h"

#include <rapidcheck.h>

#include "models/layers/work.h"
#include "runtime/planner/default_schedule.h"
#include "runtime/planner/layer_split.h"
#include "runtime/planner/memory_advice.h"
#include "runtime/planner/stage_memory.h"
#include "runtime/planner/timing_samples.h"
#include "scheduler/registry.h"
#include "tests/support/checks.h"
#include "tests/support/models.h"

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
          .pp_size = 4,
          .device = DeviceKind::kCuda,
          .dtype = DType::kBF16,
          .schedule = {schedule}};
}

std::vector<MemoryBudget> BudgetEach(int64_t bytes) {
  return {{"a", {0}, bytes}, {"b", {1}, bytes}, {"c", {2}, bytes}, {"d", {3}, bytes}};
}

Layout OnH100(const RunSpec& spec, const std::vector<MemoryBudget>& budgets = {}) {
  return MakeLayout(spec, *FindGpuModel("h100"), budgets).value();
}

std::string FitError(const RunSpec& spec, const std::vector<MemoryBudget>& budgets) {
  return ErrorOf(CheckFits(spec, OnH100(spec, budgets), budgets));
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
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-14b").value()), 14'770'033'664);
  EXPECT_EQ(CountParameters(FindPreset("qwen2.5-32b").value()), 32'763'876'352);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-14b").value()), 14'768'307'200);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-32b").value()), 32'762'123'264);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-30b-a3b").value()), 30'532'122'624);
  EXPECT_EQ(CountParameters(FindPreset("qwen3-235b-a22b").value()), 235'093'634'560);
  EXPECT_EQ(CountParameters(FindPreset("qwen1.5-moe-a2.7b").value()), 14'315'784'192);
  EXPECT_EQ(CountParameters(FindPreset("mixtral-8x7b").value()), 46'702'792'704);
  EXPECT_EQ(CountParameters(FindPreset("olmoe-1b-7b").value()), 6'919'161'856);
  EXPECT_EQ(CountParameters(FindPreset("granite-3.1-1b-a400m").value()), 1'334'628'352);
  EXPECT_EQ(CountParameters(FindPreset("gemma-3-270m").value()), 268'098'176);
  EXPECT_EQ(CountParameters(FindPreset("gemma-3-1b").value()), 999'885'952);
  EXPECT_EQ(CountParameters(FindPreset("gemma-3-4b").value()), 3'880'263'168);
  EXPECT_EQ(CountParameters(FindPreset("gemma-3-12b").value()), 11'766'034'176);
  EXPECT_EQ(CountParameters(FindPreset("gemma-3-27b").value()), 27'009'346'304);
  EXPECT_EQ(CountParameters(FindPreset("phi-3-mini").value()), 3'821'079'552);
  EXPECT_EQ(CountParameters(FindPreset("phi-4-mini").value()), 3'836'021'760);
  EXPECT_EQ(CountParameters(FindPreset("phi-4").value()), 14'659'507'200);
  EXPECT_EQ(CountParameters(FindPreset("olmo-2-1b").value()), 1'484'916'736);
  EXPECT_EQ(CountParameters(FindPreset("olmo-2-7b").value()), 7'298'617'344);
  EXPECT_EQ(CountParameters(FindPreset("olmo-2-13b").value()), 13'716'198'400);
  EXPECT_EQ(CountParameters(FindPreset("olmo-2-32b").value()), 32'234'279'936);
  EXPECT_EQ(CountParameters(FindPreset("olmo-3-7b").value()), 7'298'011'136);
  EXPECT_EQ(CountParameters(FindPreset("smollm3-3b").value()), 3'075'098'624);
  EXPECT_EQ(CountParameters(FindPreset("granite-3.3-2b").value()), 2'533'539'840);
  EXPECT_EQ(CountParameters(FindPreset("granite-3.3-8b").value()), 8'170'864'640);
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
  EXPECT_EQ(FitError(spec, BudgetEach(limit)), "");
  EXPECT_LE(OnH100(spec, BudgetEach(limit)).ArenaBytes(0), limit);
}

TEST(Layout, AStageThatDoesNotFitIsRefusedWithFlagsThatWould) {
  RunSpec spec = GpuRun("llama-1b", "fthenb");
  EXPECT_THAT(FitError(spec, BudgetEach(12 * kGib)),
              AllOf(HasSubstr("stage 0 on rank 0 needs"), HasSubstr("a has room for 12.00 GiB"),
                    HasSubstr("--recompute")));
  EXPECT_THAT(FitError(spec, BudgetEach(kGib)), HasSubstr("use more GPUs"));
  EXPECT_THAT(FitError(spec, {{"one GPU", {0, 1, 2, 3}, 40 * kGib}}), HasSubstr("4 ranks together need"));
  spec.recompute = true;
  EXPECT_EQ(FitError(spec, BudgetEach(12 * kGib)), "");
}

TEST(Layout, WhereNoFlagOfTheRunIsEnoughItIsToldTheRanksOrTheSequence) {
  RunSpec spec = GpuRun("llama-1b", "1f1b");
  spec.seq = 32768;
  spec.recompute = true;
  EXPECT_THAT(FitError(spec, BudgetEach(9 * kGib)),
              AllOf(HasSubstr(" ranks"), HasSubstr("or with --seq-length")));
}

TEST(DefaultSchedule, IsEagerUntilMemoryMakes1F1BFaster) {
  RunSpec spec = GpuRun("llama-1b", "eager1f1b");
  spec.micro_batch_size = 4;
  spec.schedule.is_default = true;
  const MachineCosts machine = PredictCosts(spec, *FindGpuModel("h100"), {450, 450, 450});
  const auto chosen = [&](int64_t bytes) {
    EXPECT_TRUE(ChooseScheduleAndLayOut(spec, machine, BudgetEach(bytes)).ok());
    return spec.schedule.name + ": " + spec.schedule.reason;
  };
  const int64_t eager = OnH100(spec).FullestArenaBytes();
  EXPECT_THAT(chosen(eager * 2 / 3), testing::StartsWith("1f1b: Memory would skew"));
  EXPECT_THAT(chosen(eager), testing::StartsWith("eager1f1b: It is the default"));
  EXPECT_THAT(chosen(kGib), testing::StartsWith("1f1b: The default, eager1f1b, does not fit"));
}

TEST(TimingSamples, ShrinkToTheLimitAndStillHaveEverySpec) {
  const RunSpec spec = GpuRun("gemma-3-1b", "auto");
  int sizes = 0;
  for (int64_t limit = 80 * kGib;; ++sizes) {
    std::set<int> specs;
    int64_t fullest = 0;
    for (const TimingSample& sample : TimingSamples(spec, *FindGpuModel("h100"), limit)) {
      specs.insert(sample.spec.model.spec_of_layer.begin(), sample.spec.model.spec_of_layer.end());
      fullest = std::max(fullest, sample.layout.ArenaBytes(0));
    }
    if (specs.empty()) break;
    EXPECT_EQ(specs.size(), spec.model.specs.size());
    ASSERT_LE(fullest, limit);
    limit = fullest - 1;
  }
  EXPECT_GE(sizes, 4);
}

TEST(AutoLayout, IsNeverSlowerThanANamedScheduleThatFitsAndNeverPassesTheLimit) {
  int cases = 0, gains = 0, mixed_recompute = 0;
  EXPECT_TRUE(rc::check([&](bool tied, bool deterministic) {
    const auto between = [](int low, int high) {
      return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
    };
    RunSpec spec = GpuRun("llama-1b", "auto", between(1, 20));
    SetKeys(spec.model, {{"num_hidden_layers", between(3, 10)}});
    spec.model.tied_embeddings = tied;
    spec.deterministic = deterministic;
    spec.micro_batch_size = 4;
    MachineCosts machine{.latency = between(0, 30) / 10.0, .update_per_parameter = between(0, 3) * 1e-8};
    machine.layers.resize(spec.model.specs.size());
    for (StageCost& cost : machine.layers)
      cost = {between(1, 20) / 10.0, between(1, 20) / 10.0, between(2, 20) / 10.0, 0.1};
    const std::vector<MemoryBudget> budgets = BudgetEach(between(8, 30) * kGib);
    const Layout found = MakeLayout(spec, machine, budgets).value();
    const bool fits = MostExceededBudget(found, budgets) == nullptr;
    double best_named = INFINITY;
    for (const std::string& name : ScheduleNames()) {
      for (const bool recompute : {false, true}) {
        spec.schedule = {name};
        spec.recompute = recompute;
        const Layout named = MakeLayout(spec, machine, budgets).value();
        if (MostExceededBudget(named, budgets) == nullptr)
          best_named = std::min(best_named, named.Predict(0).step);
      }
    }
    RC_ASSERT(best_named == INFINITY || (fits && found.Predict(0).step <= best_named));
    const auto recomputed =
        found.staging.stages() - std::ranges::count(found.staging.recompute, Recompute::kNothing);
    cases += fits ? 1 : 0;
    gains += fits && found.Predict(0).step < 0.99 * best_named ? 1 : 0;
    mixed_recompute += recomputed > 0 && recomputed < found.staging.stages() ? 1 : 0;
  }));
  EXPECT_GT(gains, cases / 2);
  EXPECT_GT(mixed_recompute, 0);
}

TEST(StageMemory, IsCloseAboveWhatARankAllocates) {
  EXPECT_TRUE(rc::check([](bool tied, bool is_sliced) {
    RunSpec spec = GpuRun(*rc::gen::element("smollm2-135m", "gemma-3-270m", "olmo-2-1b"),
                          *rc::gen::element("fthenb", "1f1b", "eager1f1b"), *rc::gen::inRange(1, 20));
    spec.model.tied_embeddings = tied;
    spec.SetRecompute(*rc::gen::elementOf(kRecomputes));
    spec.pp_size = *rc::gen::inRange(2, 9);
    spec.slices = is_sliced ? 3 : 1;
    spec.seq = spec.slices * *rc::gen::inRange(1, 300);
    const Layout layout = OnH100(spec);
    const StageMemory memory(spec, layout.table, WeightGroupOf(layout.schedules));
    for (int stage = 0; stage < spec.pp_size; ++stage) {
      const int64_t estimate = memory.Bytes(layout.staging.cuts[stage], layout.staging.cuts[stage + 1],
                                            spec.recompute_mode(), SlotsOf(layout.plans)[stage]);
      RC_ASSERT(estimate >= layout.ArenaBytes(stage) && estimate <= layout.ArenaBytes(stage) * 101 / 100);
    }
  }));
}

// Against cuDNN on an H100: milliseconds for 4 x 2,048 tokens and 32 heads, and NVIDIA's 49% of the peak at
// 8,192.
TEST(DeviceModel, AttentionCostsWhatWasMeasured) {
  const auto attention_ms = [](int batch, int seq, int head_dim) {
    RunSpec spec = GpuRun("llama-1b", "1f1b");
    std::tie(spec.micro_batch_size, spec.seq) = std::tie(batch, seq);
    SetKeys(spec.model, {{"head_dim", head_dim}});
    spec.model.hidden = 0;  // which leaves no matmuls
    DeviceModel h100 = *FindGpuModel("h100");
    h100.memory_gb_per_s = INFINITY;
    return PredictCosts(spec, h100, LinkSpeeds()).layers[1];
  };
  EXPECT_NEAR(attention_ms(4, 2048, 128).forward, 0.26, 0.01);
  EXPECT_NEAR(attention_ms(4, 2048, 128).input_grad, 0.99, 0.02);
  EXPECT_NEAR(attention_ms(4, 2048, 64).total(), 0.18 + 0.61, 0.02);
  EXPECT_NEAR(6.0 * 8192 * 8192 * 32 * 128 / attention_ms(1, 8192, 128).total() / 989e9, 0.49, 0.01);
}

// A query past the window's first 512 tokens sees 512 keys, and an earlier one all before it.
TEST(MixedLayers, AWindowIsPricedByTheKeysThatItShows) {
  RunSpec spec = GpuRun("gemma-3-1b", "1f1b");
  spec.seq = 8192;
  const double keys = 512 * 512 / 2.0 + (8192 - 512) * 512.0;
  EXPECT_DOUBLE_EQ(WorkOfLayer(spec.model, spec.micro_batch(), 1).forward.attention_flops,
                   4 * keys * 4 * 256);
  const MachineCosts machine = PredictCosts(spec, *FindGpuModel("h100"), LinkSpeeds());
  const std::vector<double> times = StagingCosts(spec, machine).LayerTimes(Recompute::kNothing);
  EXPECT_EQ(times[1], times[9]);
  EXPECT_GT(times[11], 2 * times[1]) << "the sixth block sees all keys";
  const MachineCosts read = CostsFromJson(CostsToJson(machine, spec), spec).value();
  EXPECT_EQ(StagingCosts(spec, read).LayerTimes(Recompute::kNothing), times);
}

TEST(DeviceModel, BlackwellIsKnownByItsDriversNames) {
  for (const auto& [driver_name, name] :
       {std::pair("NVIDIA B200", "b200"), {"NVIDIA GB200", "gb200"}, {"NVIDIA GeForce RTX 5090", "rtx5090"}})
    EXPECT_STREQ(ClosestModel({DeviceKind::kCuda, driver_name}).name, name);
}

}  // namespace
}  // namespace eagerpipe
