#include <cmath>
#include <cstdlib>
#include <thread>

#include "comm/local_group.h"
#include "runtime/engine/cluster.h"
#include "runtime/engine/learning_rate.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Clipping, StageNormsThreeAndFourGiveFiveAndOneFactor) {
  OnRanks(2, [](Peers& peers) {
    std::vector<double> squares(2);
    squares[peers.rank()] = peers.rank() == 0 ? 9 : 16;
    peers.Sum(squares, "");
    EXPECT_EQ(GradientNorm(squares), 5);
    EXPECT_NEAR(ClipFactor(GradientNorm(squares), 1), 0.2, 1e-7);
  });
  EXPECT_EQ(ClipFactor(0.5, 1), 1);
  EXPECT_EQ(ClipFactor(100, 0), 1);
}

TEST(LearningRate, WarmsUpThenDecaysThenStays) {
  LearningRate rate{.peak = 1, .minimum = 0.2, .warmup_steps = 4, .decay_start = 4, .decay_end = 12};
  EXPECT_EQ(rate.At(1), 0.25);
  EXPECT_EQ(rate.At(4), 1);
  EXPECT_DOUBLE_EQ(rate.At(6), 0.2 + 0.4 * (1 + std::sqrt(0.5)));
  EXPECT_EQ(rate.At(12), 0.2);
  EXPECT_EQ(rate.At(99), 0.2);
  rate.style = DecayStyle::kLinear;
  EXPECT_DOUBLE_EQ(rate.At(6), 0.8);
  rate.style = DecayStyle::kConstant;
  EXPECT_EQ(rate.At(99), 1);
}

TEST(LearningRate, GoesOnWithoutAJumpWhereverItsEndIsMoved) {
  for (const DecayStyle style : {DecayStyle::kLinear, DecayStyle::kCosine}) {
    for (const int64_t decay_steps : {0, 30}) {  // 0 for no plateau
      const auto ending_at = [&](int64_t end) {
        return LearningRate{1, 0.1, style, 10, decay_steps == 0 ? 10 : end - decay_steps, end};
      };
      const LearningRate saved = ending_at(100);
      for (const int64_t step : {5, 10, 40, 70, 85, 100}) {
        for (const int64_t end : {120, 400}) {
          const LearningRate rate = saved.ContinuedTo(ending_at(end), step);
          EXPECT_DOUBLE_EQ(rate.At(step), saved.At(step));
          for (int64_t next = std::max<int64_t>(step, 10); next < end; ++next) {
            ASSERT_LE(rate.At(next + 1), rate.At(next));
            ASSERT_LT(rate.At(next) - rate.At(next + 1), 0.05);
          }
          EXPECT_DOUBLE_EQ(rate.At(end), 0.1);
          if (decay_steps > 0 && step <= 70) {
            EXPECT_EQ(rate.At(end - 1), ending_at(end).At(end - 1));
          }
        }
      }
    }
  }
}

TEST(Peers, GatherAndAgreeWorkAtAnySize) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    OnRanks(ranks, [=](Peers& peers) {
      const auto text_of = [](int rank) {
        return std::string(rank % 3 * 7, ':') + std::string(rank % 2, '\0');
      };
      const std::vector<std::string> texts = peers.Gather(text_of(peers.rank()), "");
      ASSERT_EQ(texts.size(), ranks);
      for (int rank = 0; rank < ranks; ++rank) EXPECT_EQ(texts[rank], text_of(rank));
      EXPECT_EQ(ErrorOf(peers.Agree(absl::NotFoundError("all"))), "all");
      EXPECT_EQ(ErrorOf(peers.Agree(peers.rank() >= 2 ? absl::NotFoundError("some") : absl::OkStatus())),
                ranks > 2 ? "rank 2: some" : "");
    });
  }
}

TEST(WatchdogDeathTest, NamesThePeerThatNeverComes) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  const auto wait_alone = [] {
    const auto groups = CreateLocalGroups(2);
    Peers peers(*groups[0], Seconds(0.05));
    peers.StartTraining();
    peers.Gather("", "in step 7");
  };
  EXPECT_EXIT(wait_alone(), testing::ExitedWithCode(Watchdog::kExitCode),
              "rank 0 made no progress for 0.05 s in step 7, waiting for rank 1");
}

Placement OnGpu(const std::string& host, const std::string& uuid) {
  return {host, {DeviceKind::kCuda, "NVIDIA H100", uuid}, int64_t{8} << 30};
}

TEST(Placements, AGpuIsKnownByItsUuid) {
  EXPECT_EQ(ErrorOf(CheckPlacements({OnGpu("a", "GPU-1"), OnGpu("a", "GPU-2")}, false)), "");
  const std::vector<Placement> shared = {OnGpu("a", "GPU-1"), OnGpu("a", "GPU-2"),
                                         OnGpu("container", "GPU-1")};
  EXPECT_THAT(ErrorOf(CheckPlacements(shared, false)),
              AllOf(HasSubstr("ranks 0 and 2 are both on GPU-1"), HasSubstr("--share-gpu")));
  EXPECT_EQ(ErrorOf(CheckPlacements(shared, true)), "");
  EXPECT_THAT(BudgetsOf(shared)[0].ranks, ElementsAre(0, 2));
}

TEST(Placements, RanksMustAgreeOnTheKindOfDevice) {
  EXPECT_THAT(ErrorOf(CheckPlacements({OnGpu("a", "GPU-1"), {"b", {.name = "cpu"}}}, true)),
              HasSubstr("rank 1 on b would use cpu"));
}

}  // namespace
}  // namespace eagerpipe
