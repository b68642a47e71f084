#include "scheduler/lowering.h"

#include <rapidcheck.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "scheduler/builtin_schedules.h"
#include "scheduler/registry.h"
#include "tests/support/checks.h"
#include "tests/support/random_schedule.h"

namespace eagerpipe {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr std::array kReceiveTimes = {ReceiveTime::kEarly, ReceiveTime::kBuffered, ReceiveTime::kLate};

Plan LowerEvenly(const Schedule& schedule, const LoweringOptions& options = {}) {
  return Lower(schedule, {std::vector<StageCost>(schedule.stages()), 0.5}, options).value();
}

// Replays a timeline on labelled slots, knowing nothing of how they were assigned: every read must find what
// it is meant to, and no write may overlap another use.
class SlotAudit {
 public:
  SlotAudit(const Plan& plan, const Timeline& timeline) {
    for (size_t rank = 0; rank < plan.ranks.size(); ++rank) {
      for (size_t position = 0; position < plan.ranks[rank].jobs.size(); ++position) {
        const auto& [job, slots, inputs, merged, drained, grad_reduces, after_transfers] =
            plan.ranks[rank].jobs[position];
        const auto use = [&, &job = job](const Slot& slot, bool writes, int cut) {
          Add(slot, {timeline.jobs[rank][position], writes, {job.unit(), cut}});
        };
        const auto share = [&, &job = job](const Slot& slot, bool is_first) {
          Add(slot, {timeline.jobs[rank][position], is_first, {job.micro_batch, job.stage}});
        };
        if (job.kind != JobKind::kWeightGrad) share(slots.keys, job.IsForward() && job.slice == 0);
        if (job.ComputesInputGrad()) share(slots.key_grads, job.slice == job.slices - 1);
        use(slots.saved, job.IsForward(), job.stage);
        if (job.IsForward() || job.ComputesInputGrad()) use(slots.input, false, job.stage);
        if (job.IsForward()) use(slots.output, true, job.stage + 1);
        if (!job.IsForward()) use(slots.output_grad, false, job.stage + 1);
        if (job.ComputesInputGrad()) use(slots.input_grad, true, job.stage);
      }
    }
    for (size_t id = 0; id < plan.transfers.size(); ++id) {
      const Transfer& transfer = plan.transfers[id];
      if (!transfer.source.exists()) continue;
      const Job& producer = plan.ranks[transfer.from].jobs[transfer.send_after].job;
      const Label label{producer.unit(), producer.stage + (producer.IsForward() ? 1 : 0)};
      Add(transfer.source, {timeline.transfers[id], false, label});
      Add(transfer.destination, {timeline.transfers[id], true, label});
    }
  }

  bool Passes() {
    for (auto& [slot, uses] : uses_) {
      std::ranges::sort(uses, {}, [](const Use& use) { return use.span.start; });
      Label content{kNone, kNone};
      double written_at = 0, busy_until = 0;
      for (const Use& use : uses) {
        if (use.writes ? use.span.start < busy_until : use.label != content || use.span.start < written_at)
          return false;
        if (use.writes) std::tie(content, written_at) = std::pair(use.label, use.span.end);
        busy_until = std::max(busy_until, use.span.end);
      }
    }
    return true;
  }

 private:
  using Label = std::pair<int, int>;  // a unit, and the cut that it crosses
  struct Use {
    Span span;
    bool writes;
    Label label;
  };

  void Add(const Slot& slot, const Use& use) {
    if (slot.exists()) uses_[{slot.stage, slot.pool, slot.index}].push_back(use);
  }

  std::map<std::tuple<int, Pool, int>, std::vector<Use>> uses_;
};

Costs RandomCosts(int stages) {
  const auto time = [] { return *rc::gen::element(0.125, 1.0, 3.0, 50.0); };
  Costs costs{.latency = time()};
  for (int stage = 0; stage < stages; ++stage) costs.stages.push_back({time(), time(), time()});
  return costs;
}

int Between(int lowest, int highest) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
}

TEST(Lowering, EveryBuiltinFinishesWithUnbufferedSends) {
  for (const std::string& name : ScheduleNames()) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (int micro_batches = 1; micro_batches <= 32; ++micro_batches) {
        for (const ReceiveTime receive_time : kReceiveTimes) {
          const Plan plan = LowerEvenly(BuildSchedule(name, {ranks, micro_batches}).value(),
                                        {receive_time, micro_batches % 2 == 0});
          ASSERT_EQ(ErrorOf(CheckFinishes(plan)), "") << name << " " << ranks << " " << micro_batches;
        }
      }
    }
  }
}

TEST(Lowering, AnyValidScheduleFinishesWithSafeSlotsAtAnyTiming) {
  EXPECT_TRUE(rc::check([](uint64_t seed, bool tied, bool is_data_parallel, bool jobs_communicate) {
    const ReceiveTime receive_time = *rc::gen::elementOf(kReceiveTimes);
    for (int repeat = 0; repeat < 10; ++repeat) {
      const int ranks = Between(1, 6), slices = repeat < 6 ? 1 : Between(2, 5),
                micro_batches = Between(1, 12 / slices);
      const Schedule schedule =
          repeat % 2 == 0
              ? RandomSchedule(ranks, Between(ranks, 3 * ranks), micro_batches, seed, slices)
              : BuildSchedule(*rc::gen::elementOf(ScheduleNames()), {ranks, micro_batches, 2, slices})
                    .value();
      Costs costs = RandomCosts(schedule.stages());
      for (int stage = 0; stage < schedule.stages() && is_data_parallel; ++stage)
        costs.grad_reduces.emplace_back(Between(stage + 1 == schedule.stages() ? 1 : 0, 3),
                                        *rc::gen::element(0.0, 0.5, 40.0));
      const absl::StatusOr<Plan> plan = Lower(schedule, costs, {receive_time, tied, false, jobs_communicate});
      RC_ASSERT(ErrorOf(plan) == "");
      for (const Rules rules : {Rules::kSlots, Rules::kOneAtATime}) {
        RC_ASSERT(SlotAudit(*plan, Simulate(*plan, RandomCosts(schedule.stages()), rules).value()).Passes());
      }
    }
  }));
}

TEST(Lowering, TheAuditFailsWithoutTheReuseWaits) {
  const Plan plan = LowerEvenly(Eager1F1B({4, 16}));
  EXPECT_FALSE(
      SlotAudit(plan, Simulate(plan, {std::vector<StageCost>(4), 50}, Rules::kDataFlow).value()).Passes());
}

TEST(Lowering, SwappingTwoTransfersPrintsTheCycle) {
  Plan plan = LowerEvenly(OneFOneB({2, 2}));
  std::swap(plan.ranks[0].transfers[0], plan.ranks[0].transfers[1]);
  EXPECT_THAT(
      ErrorOf(CheckFinishes(plan)),
      AllOf(HasSubstr("would hang"), HasSubstr("waits for the activation of 0F0 from rank 0 to rank 1"),
            HasSubstr("waits for the activation of 0F1 from rank 0 to rank 1")));
}

TEST(Lowering, AJobsCollectivesBeforeItsInputPrintTheCycle) {
  Plan plan = LowerEvenly(OneFOneB({2, 2}), {.jobs_communicate = true});
  EXPECT_EQ(plan.ranks[1].jobs[0].after_transfers, 1);
  plan.ranks[1].jobs[0].after_transfers = 0;
  EXPECT_THAT(ErrorOf(CheckFinishes(plan)),
              AllOf(HasSubstr("waits for job 1F0 on rank 1"), HasSubstr("waits for the activation of 0F0")));
}

// 1F1B on two ranks with four micro-batches, F = 1 and B = 2: the last B jobs run from 11 to 13 on rank 1,
// and from 13 to 15 on rank 0.
TEST(Lowering, GradientSumsFollowTheirLayersIntoTheDrain) {
  const Costs costs{.stages = std::vector<StageCost>(2), .grad_reduces = {{0.25, 0.25}, {2, 0.5}}};
  const auto simulate = [&](ReceiveTime receive_time) {
    const Plan plan = Lower(OneFOneB({2, 4}), costs, {receive_time}).value();
    const Timeline timeline = Simulate(plan, costs, Rules::kSlots).value();
    std::vector<double> starts;
    for (const int rank : {1, 0}) {
      for (const int id : plan.ranks[rank].jobs.back().grad_reduces)
        starts.push_back(timeline.transfers[id].start);
    }
    starts.push_back(timeline.step);
    return starts;
  };
  EXPECT_THAT(simulate(ReceiveTime::kEarly), testing::ElementsAre(12, 14, 14, 15, 15.25));
  EXPECT_THAT(simulate(ReceiveTime::kLate), testing::ElementsAre(13, 15, 15, 15.25, 15.5));
}

TEST(Lowering, RanksThatWaitForEachOtherAreRefusedWithTheCycle) {
  Schedule schedule = FThenB({2, 2});
  std::swap(schedule.jobs[0][1], schedule.jobs[0][2]);
  EXPECT_THAT(ErrorOf(Lower(schedule, {std::vector<StageCost>(2)}, {})),
              AllOf(HasSubstr("waits for job 0B0 on rank 0"), HasSubstr("waits for job 1F1 on rank 1")));
}

TEST(Lowering, StagesOnOneRankMustRunInOrder) {
  Schedule schedule = RandomSchedule(1, 2, 1, 0);
  std::swap(schedule.jobs[0][0], schedule.jobs[0][1]);
  EXPECT_THAT(ErrorOf(Lower(schedule, {std::vector<StageCost>(2)}, {})),
              HasSubstr("job 1F0 comes before 0F0"));
}

TEST(Lowering, SavedSlotsAreTheWarmUpCounts) {
  for (int stage = 0; stage < 4; ++stage) {
    EXPECT_EQ(LowerEvenly(FThenB({4, 16})).PoolSize(stage, Pool::kSaved), 16);
    EXPECT_EQ(LowerEvenly(OneFOneB({4, 16})).PoolSize(stage, Pool::kSaved), 4 - stage);
    EXPECT_EQ(PeakLiveMicroBatches(LowerEvenly(Eager1F1B({4, 16})), stage), 2 * (4 - stage) - 1);
  }
}

TEST(Lowering, PoolsDoNotGrowWithMicroBatches) {
  for (const auto build : {OneFOneB, Eager1F1B}) {
    for (const ReceiveTime receive_time : kReceiveTimes) {
      for (int ranks = 1; ranks <= 4; ++ranks) {
        EXPECT_EQ(LowerEvenly(build({ranks, 8}), {receive_time}).pool_sizes,
                  LowerEvenly(build({ranks, 64}), {receive_time}).pool_sizes);
      }
    }
  }
}

}  // namespace
}  // namespace eagerpipe
