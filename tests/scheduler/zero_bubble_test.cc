#include "scheduler/builtin_schedules.h"
#include "scheduler/job_order_search.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using testing::AllOf;
using testing::HasSubstr;

struct Simulated {
  Simulated(const Schedule& schedule, StageCost cost, double latency = 0)
      : costs{std::vector(schedule.stages(), cost), latency},
        plan(Lower(schedule, costs, {.merge_weight_grads = true}).value()),
        timeline(Simulate(plan, costs, Rules::kSlots).value()) {}

  double Busy() const {
    return costs.stages[0].total() * plan.micro_batches * plan.stages() /
           static_cast<double>(plan.ranks.size());
  }

  // Between two meetings at the optimizer.
  double Idle() const { return timeline.makespan - Busy(); }

  // As the zero-bubble paper counts: from the rank's own first job to its last.
  double OwnIdle(int rank) const {
    return timeline.jobs[rank].back().end - timeline.jobs[rank].front().start - Busy();
  }

  Costs costs;
  Plan plan;
  Timeline timeline;
};

TEST(PublishedBubbles, InterleavingDividesTheBubbleByTheStagesPerRank) {
  for (const int ranks : {2, 4, 8}) {
    for (const int each : {1, 2, 3}) {
      // A stage costs 1 / `each` of a rank's 6.
      const double part = 2.0 / each;
      EXPECT_NEAR(Simulated(Interleaved({ranks, 4 * ranks, each}), {part, part, part}).Idle(),
                  (ranks - 1) * 6.0 / each, 1e-9);
    }
  }
}

TEST(PublishedBubbles, H1IdlesForFPlusIMinusWWithPMicroBatchesLive) {
  for (const int ranks : {2, 4, 7}) {
    for (const StageCost& cost : {StageCost{1, 1, 1}, StageCost{4, 5, 3}}) {
      const Simulated run(ZeroBubbleH1({ranks, 3 * ranks + 1}), cost);
      EXPECT_EQ(run.Idle(), (ranks - 1) * (cost.forward + cost.input_grad - cost.weight_grad));
      for (int rank = 0; rank < ranks; ++rank) EXPECT_EQ(PeakLiveMicroBatches(run.plan, rank), ranks);
    }
  }
}

// The paper reaches zero by letting each rank start its next step alone. Ours meet at the optimizer, for the
// global norm, so the last rank's wait for its first input remains: (P - 1) F.
TEST(PublishedBubbles, H2HasNoneOfItsOwnButWaitsForTheFill) {
  for (const int ranks : {2, 4, 7}) {
    const Simulated run(ZeroBubbleH2({ranks, 4 * ranks + 1}), {1, 1, 1});
    EXPECT_EQ(run.Idle(), ranks - 1);
    EXPECT_EQ(Simulated(ZeroBubbleH2({ranks, 4 * ranks}), {4, 5, 3}).OwnIdle(0),
              (ranks - 1) * (4 + 5 - 2 * 3));
    for (int rank = 0; rank < ranks; ++rank) {
      EXPECT_EQ(run.OwnIdle(rank), 0);
      EXPECT_EQ(PeakLiveMicroBatches(run.plan, rank), 2 * ranks - 1);
    }
  }
}

// Its stages are half as large, so 2P of them are 1F1B's memory, and the fill is half of H2's.
TEST(PublishedBubbles, VHasNoneOfItsOwnWithTheMemoryOf1F1B) {
  for (const int ranks : {1, 2, 4, 7}) {
    const Simulated run(ZeroBubbleV({ranks, 3 * ranks}), {0.5, 0.5, 0.5});
    EXPECT_EQ(run.Idle(), (ranks - 1) * 0.5);
    for (int rank = 0; rank < ranks; ++rank) {
      EXPECT_EQ(run.OwnIdle(rank), 0);
      EXPECT_EQ(PeakLiveMicroBatches(run.plan, rank), 2 * ranks);
    }
  }
}

TEST(JobOrderSearch, LeavesOnlyTheFillOverASlowLinkAndNoMoreMemoryThanHelps) {
  const Costs costs{std::vector<StageCost>(4), 0.5};
  const Simulated found(SearchJobOrder({LoopPlacement(4, 1), 16, std::vector(4, 16)}, costs), {}, 0.5);
  EXPECT_EQ(found.Idle(), 3 * 1.5);
  EXPECT_LE(found.Idle(), Simulated(OneFOneB({4, 16}), {}, 0.5).Idle() / 4);
  for (int rank = 0; rank < 4; ++rank) EXPECT_LE(PeakLiveMicroBatches(found.plan, rank), 11);
}

TEST(JobOrderSearch, GreedyTimesAreTheSimulatorsAndLimitsHold) {
  for (const int group : {1, 2, 4}) {
    for (const int limit : {1, 4, 7}) {
      const Costs costs{std::vector(6, StageCost{3, 4, 2, 0.5}), 1.25};
      const GreedyResult result =
          ScheduleGreedily({VPlacement(3, 2), 13, std::vector(6, limit), limit == 4, group}, costs);
      const Plan plan = Lower(result.schedule, costs, {.merge_weight_grads = true}).value();
      EXPECT_EQ(Simulate(plan, costs, Rules::kDataFlow).value().makespan, StepTime(result.busy, costs));
      EXPECT_LE(PeakLiveMicroBatches(plan, 0), 2 * limit);
    }
  }
}

TEST(JobOrderSearch, TimingGivesUpOnlyOnWhatIsSlowerThanTheLimit) {
  EXPECT_TRUE(rc::check([](bool in_a_v, bool alternate, bool buffered) {
    const auto between = [](int low, int high) {
      return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
    };
    const int ranks = between(1, 5), slices = std::max(1, between(-3, 5));
    GreedyRules rules{(in_a_v ? VPlacement : LoopPlacement)(ranks, between(1, 2)),
                      between(1, 40 / slices),
                      {},
                      alternate,
                      slices > 1 ? 1 : 1 << between(0, 2),
                      buffered,
                      slices};
    Costs costs{.latency = between(0, 20) / 10.0, .updates = std::vector(ranks, between(0, 20) / 10.0)};
    while (costs.stages.size() < rules.stage_rank.size()) {
      rules.live_limit.push_back(slices + between(0, 11));
      costs.stages.push_back({between(0, 20) / 10.0, between(0, 20) / 10.0, between(2, 20) / 10.0, 0.1,
                              between(0, 40) / 10.0, between(0, 40) / 10.0});
      costs.stages.back().LimitGrowth();
    }
    const GreedyResult result = ScheduleGreedily(rules, costs);
    RC_ASSERT(CheckCoverage(result.schedule).ok());
    const double step = StepTime(result.busy, costs);
    RC_ASSERT(TimeGreedily(rules, costs, step).step == step);
    RC_ASSERT(TimeGreedily(rules, costs, 0).jobs == 0);
  }));
}

TEST(ScheduleCsv, WhatWeWriteReadsBack) {
  for (const std::string& name : ScheduleNames()) {
    const Schedule schedule = BuildSchedule(name, {3, 5, 2, name == "1f1b" ? 12 : 1}).value(),
                   again = ParseScheduleCsv(ScheduleCsv(schedule)).value();
    EXPECT_TRUE(again.jobs == schedule.jobs && again.stage_rank == schedule.stage_rank &&
                again.micro_batches == 5)
        << name;
  }
}

TEST(ScheduleCsv, ReadsSpreadsheetsAndPyTorchsLoweredFiles) {
  for (const char* text :
       {"0F0,0F1,,0B0,0B1\n,1F0,1B0,1F1,1B1\n",
        "\xEF\xBB\xBFsep=;\r\n\"0f0\"; 0f1;0b0;0b1;;\r\n;;;\r\n\r\n1F0;1B0;1F1;1B1",
        "0F0\t0F1\t0B0\t0B1\r1F0\t1B0\t1F1\t1B1\r",
        "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0REDUCE_GRAD\n1RECV_F0,1F0,(1B0;1F1)OVERLAP_F_B,1B1\n"}) {
    EXPECT_TRUE(ParseScheduleCsv(text).value().jobs == OneFOneB({2, 2}).jobs) << text;
  }
}

TEST(ScheduleCsv, ABadOneIsRefusedWithItsPlace) {
  EXPECT_THAT(ErrorOf(ParseScheduleCsv("0F0,0B0\n1F0,1X0")), HasSubstr("line 2 has '1X0'"));
  EXPECT_THAT(ErrorOf(ParseScheduleCsv("rank,step 1\n0F0")), HasSubstr("no header"));
  EXPECT_THAT(ErrorOf(ParseScheduleCsv("0F2000000")), HasSubstr("limit"));
  EXPECT_THAT(ErrorOf(ParseScheduleCsv(",,\n")), HasSubstr("no jobs"));
  const Schedule cycle = ParseScheduleCsv("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1").value();
  EXPECT_THAT(ErrorOf(WithGrid(Lower(cycle, {std::vector<StageCost>(2)}, {}).status(), cycle)),
              AllOf(HasSubstr("rank 0: 0F0 [0B0][0F1] 0B1"), HasSubstr("rank 1: 1F0 [1F1][1B0] 1B1")));
  EXPECT_THAT(ErrorOf(CheckGradientOrder(ParseScheduleCsv("0F0,0F1,0B1,0B0").value())),
              HasSubstr("job 0B1 comes before"));
}

}  // namespace
}  // namespace eagerpipe
