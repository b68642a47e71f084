#include "absl/strings/str_cat.h"
#include "scheduler/builtin_schedules.h"
#include "tests/runtime/on_grids.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

class Grids : public OnEachDevice {};

TEST_P(Grids, MatchOneRankInEveryFamily) {
  bool tied = false;
  for (const std::string& family : TextModelTypes()) {
    const Training alone = OfFamily(family, tied = !tied, GetParam());
    const TrainingRecord expected = alone.Run();
    for (const Grid& grid : {Grid{2, 2, 1}, Grid{1, 2, 2}, Grid{2, 2, 2}}) {
      SCOPED_TRACE(absl::StrCat(family, " on ", grid.dp_size, grid.pp_size, grid.tp_size));
      Training training = OnGrid(alone, grid);
      training.spec.recompute = grid.size() == 8;
      if (grid.dp_size == 1) training.spec.schedule = {"zb-h1"};
      ExpectClose(training.Run(), expected, 1e-5);
    }
  }
}

// Three data-parallel ranks need padding, and get nothing at all of some tensors; four tensor-parallel ones
// get uneven vocabularies.
TEST_P(Grids, AwkwardSizesMatchOneRank) {
  Training alone = OfFamily("gpt2", true, GetParam());
  SetKeys(alone.spec.model, {{"intermediate_size", 44}, {"n_inner", 44}});
  alone.spec.micro_batch_size = 2;
  alone.spec.seq = 14;
  alone.spec.separate_documents = true;
  const TrainingRecord expected = alone.Run();
  for (const Grid& grid : {Grid{3, 1, 1}, Grid{1, 1, 4}, Grid{3, 1, 2}})
    ExpectClose(OnGrid(alone, grid).Run(), expected, 1e-5);
}

TEST_P(Grids, MergedWeightGradientsMatchOneRank) {
  for (const char* family : {"gpt2", "olmo3"}) {
    Training alone = OfFamily(family, true, GetParam());
    alone.spec.deterministic = false;
    alone.spec.micro_batches = 8;
    Training training = OnGrid(alone, {2, 2, 2});
    Schedule schedule = FThenB({2, 4});
    for (std::vector<Job>& jobs : schedule.jobs) {
      for (int micro_batch = 0; micro_batch < 4; ++micro_batch) {
        jobs[4 + micro_batch].kind = JobKind::kInputGrad;
        jobs.push_back({jobs[0].stage, JobKind::kWeightGrad, micro_batch});
      }
    }
    schedule.weight_group = 2;
    training.spec.schedule = {.given = schedule};
    ExpectClose(training.Run(), alone.Run(), 1e-5);
  }
}

TEST_P(Grids, Bf16MatchesOneRankWithinRounding) {
  Training alone = OfFamily("qwen3", true, GetParam());
  alone.spec.dtype = DType::kBF16;
  ExpectClose(OnGrid(alone, {2, 2, 2}).Run(), alone.Run(), 0.05);
}

TEST_P(Grids, ThePipelineChangesNoBit) {
  for (const Grid& grid : {Grid{3, 1, 1}, Grid{2, 1, 2}}) {
    Training training = OnGrid(OfFamily("gpt2", true, GetParam()), grid);
    training.spec.dtype = DType::kBF16;
    const TrainingRecord expected = training.Run();
    training.spec.pp_size = 2;
    training.spec.evaluates = true;
    training.before_step = [](int /*step*/, Trainer& trainer) { trainer.Evaluate(""); };
    for (const ScheduleChoice& choice :
         {ScheduleChoice{"zb-v"}, {"1f1b", false}, {RegisterRandomSchedule(2, 5)}}) {
      training.spec.schedule = choice;
      training.spec.recompute = !choice.overlap;
      EXPECT_EQ(FirstDifference(training.Run(), expected), "") << choice.name;
    }
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(Grids);

TEST(GridMemory, DataParallelismShardsTheOptimizerAndTensorParallelismTheWeights) {
  RunSpec spec{.model = *FindPreset("llama-3-8b"),
               .seq = 2048,
               .micro_batches = 4,
               .pp_size = 2,
               .dtype = DType::kBF16,
               .layer_split = {16, 16}};
  const auto memory = [&] { return MakeLayout(spec, ClosestModel(DeviceInfo()), {}).value().memory[0][0]; };
  const MemoryUse alone = memory();
  spec.dp_size = 2;
  EXPECT_EQ(memory().optimizer, alone.optimizer / 2);
  EXPECT_EQ(memory().weights, alone.weights);
  spec.tp_size = 2;
  EXPECT_NEAR(static_cast<double>(memory().weights) / static_cast<double>(alone.weights), 0.5, 1e-3);
  EXPECT_EQ(memory().messages, alone.messages / 2);
}

TEST(GridRanks, GroupsAreTheLinesOfTheGrid) {
  const Grid grid{.dp_size = 3, .pp_size = 4, .tp_size = 2};
  const auto listed = [](const Members& members) {
    std::vector<int> ranks(members.count);
    for (int index = 0; index < members.count; ++index) ranks[index] = members.RankAt(index);
    return ranks;
  };
  EXPECT_THAT(listed(grid.TpGroupOf(15)), testing::ElementsAre(14, 15));
  EXPECT_THAT(listed(grid.DpGroupOf(15)), testing::ElementsAre(13, 15, 17));
  EXPECT_THAT(listed(grid.PipelineOf(15)), testing::ElementsAre(3, 9, 15, 21));
  EXPECT_THAT(listed(grid.StageGroupOf(15)), testing::ElementsAre(12, 13, 14, 15, 16, 17));
}

}  // namespace

}  // namespace eagerpipe
