#include <algorithm>

#include "absl/strings/str_join.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using testing::HasSubstr;

std::string JobsText(const Schedule& schedule, int rank) {
  return absl::StrJoin(schedule.jobs[rank], " ",
                       [](std::string* out, const Job& job) { *out += ToString(job); });
}

Timeline SimulateNamed(const std::string& name, int ranks, int micro_batches, double latency, Rules rules,
                       ReceiveTime receive_time = ReceiveTime::kEarly) {
  const Costs costs{std::vector<StageCost>(ranks), latency};
  const Plan plan = Lower(BuildSchedule(name, {ranks, micro_batches}).value(), costs, {receive_time}).value();
  return Simulate(plan, costs, rules).value();
}

TEST(BuiltinSchedules, HaveTheirPublishedOrders) {
  EXPECT_EQ(JobsText(FThenB({3, 3}), 1), "1F0 1F1 1F2 1B0 1B1 1B2");
  EXPECT_EQ(JobsText(OneFOneB({3, 4}), 1), "1F0 1F1 1B0 1F2 1B1 1F3 1B2 1B3");
  EXPECT_EQ(JobsText(Eager1F1B({3, 4}), 1), "1F0 1F1 1F2 1B0 1F3 1B1 1B2 1B3");
  EXPECT_EQ(JobsText(Eager1F1B({4, 2}), 0), "0F0 0F1 0B0 0B1");
}

TEST(BuiltinSchedules, MatchTheClosedFormWithoutLatency) {
  for (const char* name : {"fthenb", "1f1b", "eager1f1b"}) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (const int micro_batches : {1, 2, 3, 8, 32}) {
        const Timeline timeline = SimulateNamed(name, ranks, micro_batches, 0, Rules::kSlots);
        EXPECT_EQ(timeline.makespan, 3 * (micro_batches + ranks - 1))
            << name << " " << ranks << " " << micro_batches;
        EXPECT_NEAR(timeline.bubble, (ranks - 1.0) / (micro_batches + ranks - 1), 1e-12);
      }
    }
  }
}

TEST(BuiltinSchedules, EagerHidesLatencyAndOurSlotsCostItNothing) {
  for (const Rules rules : {Rules::kDataFlow, Rules::kSlots}) {
    EXPECT_EQ(SimulateNamed("1f1b", 4, 8, 0.5, rules).makespan, 41);
    EXPECT_EQ(SimulateNamed("fthenb", 4, 8, 0.5, rules).makespan, 36);
    EXPECT_EQ(SimulateNamed("eager1f1b", 4, 8, 0.5, rules).makespan, 36);
    EXPECT_EQ(SimulateNamed("eager1f1b", 4, 64, 0.5, rules).makespan, 3 * 67 + 3);
  }
}

TEST(BuiltinSchedules, BufferedTransfersHideLatencyToo) {
  EXPECT_NEAR(SimulateNamed("eager1f1b", 4, 8, 0.5, Rules::kSlots, ReceiveTime::kBuffered).makespan, 36,
              0.02);
}

TEST(BuiltinSchedules, WithoutOverlapEveryReceiveIsExposed) {
  // The second of two stages pays for each of its 8 receives, then the first for each of its 8.
  EXPECT_EQ(SimulateNamed("fthenb", 2, 8, 0.5, Rules::kDataFlow, ReceiveTime::kLate).makespan, 27 + 16 * 0.5);
}

TEST(Registry, IgnoresCaseAndListsNamesOnAMistake) {
  EXPECT_EQ(ErrorOf(BuildSchedule("Eager1F1B", {2, 2})), "");
  EXPECT_THAT(ErrorOf(BuildSchedule("gpipe", {2, 2})), HasSubstr("fthenb, 1f1b, eager1f1b"));
  EXPECT_THAT(ErrorOf(RegisterSchedule("1F1B", FThenB)), HasSubstr("already registered"));
  EXPECT_THAT(ErrorOf(BuildSchedule("1f1b", {1024, 1 << 20})), HasSubstr("at most 1048576"));
}

TEST(Coverage, NamesTheJobAtFault) {
  const auto error_after = [](const std::function<void(std::vector<Job>&)>& edit) {
    Schedule schedule = OneFOneB({2, 2});
    edit(schedule.jobs[1]);
    return ErrorOf(CheckCoverage(schedule));
  };
  EXPECT_EQ(error_after([](auto& jobs) { jobs.pop_back(); }), "job 1B1 is missing");
  EXPECT_EQ(error_after([](auto& jobs) { jobs.back().kind = JobKind::kInputGrad; }), "job 1W1 is missing");
  EXPECT_EQ(error_after([](auto& jobs) { std::swap(jobs[0], jobs[1]); }),
            "job 1B0 on rank 1 comes before its F");
  EXPECT_EQ(error_after([](auto& jobs) { jobs[1].kind = JobKind::kWeightGrad; }),
            "job 1W0 on rank 1 comes before its I");
  EXPECT_THAT(error_after([](auto& jobs) { jobs[2] = jobs[0]; }), HasSubstr("1F0 on rank 1 repeats"));
  EXPECT_THAT(error_after([](auto& jobs) { jobs[0].stage = 0; }), HasSubstr("belongs to rank 0"));
  EXPECT_THAT(error_after([](auto& jobs) { jobs[0].micro_batch = 2; }),
              HasSubstr("outside 2 stages and 2 micro-batches"));
}

}  // namespace
}  // namespace eagerpipe
