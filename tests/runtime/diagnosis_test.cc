#include "runtime/profile/diagnosis.h"

#include "absl/strings/str_split.h"
#include "runtime/planner/layer_split.h"
#include "runtime/profile/breakdown.h"
#include "runtime/profile/live_memory.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

// Steps with made-up times, so that every answer is known exactly.
namespace eagerpipe {
namespace {

using testing::HasSubstr;

// Every half block takes 0.5 ms in each of F, I and W, times its rank's slowness, and the rest takes nothing.
struct IdealRun {
  IdealRun(const std::string& schedule, int ranks, int micro_batches)
      : slowness(ranks, 1), placements(ranks, {"h"}) {
    SetKeys(spec.model, {{"num_hidden_layers", 4 * ranks}});
    spec.layer_split.assign(ranks, 4);
    spec.pp_size = ranks;
    spec.micro_batches = micro_batches;
    spec.schedule = {.name = schedule};
  }

  Timeline Simulated() {
    const StageCost none{0, 0, 0}, half{0.5, 0.5, 0.5};
    Costs costs = MakeLayout(spec, {.layers = {none, half, half, none}, .latency = latency}, {})->costs;
    layout =
        MakeLayout(spec, ClosestModel(DeviceInfo()), {}).value();  // as a run would, knowing none of that
    for (int stage = 0; stage < layout.staging.stages(); ++stage)
      costs.stages[stage].Scale(slowness[layout.staging.stage_rank[stage]]);
    return Simulate(layout.plans[0], costs, Rules::kSlots).value();
  }

  // Each rank has a clock of its own, and its links time only their copies, at the two ends of the wire.
  GridStep Measure() {
    const Timeline timeline = Simulated();
    const Plan& plan = layout.plans[0];
    const auto late = [&](Span span) { return Span{data_ms + span.start, data_ms + span.end}; };
    const double end = data_ms + timeline.step;
    GridStep step;
    OnRanks(spec.pp_size, [&](Peers& peers) {
      const int rank = peers.rank();
      const double skew = 1000.0 * rank;
      Activity activity{
          .norm = {end, end}, .update = {end, end}, .step_ms = end, .begin = data_ms, .host_start = skew};
      for (const Span& job : timeline.jobs[rank]) activity.jobs.push_back(late(job));
      for (const int id : plan.ranks[rank].transfers) {
        const double time =
            plan.transfers[id].from == rank ? timeline.transfers[id].start : timeline.transfers[id].end;
        activity.transfers.push_back(late({time, time}));
      }
      const Span data{skew, skew + (rank == 1 ? data_ms : 0)};
      GridStep all = CollectStep(AlignStep(1, activity, data, -skew, plan, spec.grid(), peers), peers);
      if (rank == 0) step = std::move(all);
    });
    return step;
  }

  void Apply(const std::string& flags) {
    const std::vector<std::string> words = absl::StrSplit(flags, ' ');
    for (size_t i = 0; i < words.size(); i += 2) {
      if (words[i] == "--schedule") spec.schedule.name = words[i + 1];
      if (words[i] == "--layer-split") spec.layer_split = ParseLayerSplit(words[i + 1]).value();
      if (words[i] == "--micro-batches") spec.micro_batches = std::stoi(words[i + 1]);
      if (words[i] == "--send-recv-overlap") spec.schedule.overlap = true;
    }
  }

  ProfiledRun profiled() const { return {spec, layout, placements, budgets}; }
  Diagnosis Explain(const GridStep& step) const {
    return Diagnose(profiled(), step, BuildOtherSchedules(profiled()));
  }

  RunSpec spec = Training().spec;
  std::vector<double> slowness;
  double latency = 0, data_ms = 0;
  std::vector<Placement> placements;
  std::vector<MemoryBudget> budgets;
  Layout layout;
};

// F takes 4, B 8 and a message 1. Rank 1 runs F at 5 and 9 and B at 13 and 21; rank 0 runs B at 22 and 30.
TEST(Breakdown, KeepsTheWireApartFromWaiting) {
  IdealRun run("fthenb", 2, 2);
  run.latency = 1;
  const GridStep step = run.Measure();
  const StepTiming first = BreakDown(step[0], run.layout.plans[0], 0),
                   last = BreakDown(step[1], run.layout.plans[0], 1);
  EXPECT_EQ(first.step_ms, 38);
  EXPECT_THAT(first.compute, testing::ElementsAre(8, 16, 0, 0, 0));
  for (const StepTiming& timing : {first, last}) {
    EXPECT_THAT(timing.exposed, testing::ElementsAre(1, 1, 0, 0, 0));
    EXPECT_THAT(timing.hidden, testing::ElementsAre(1, 1, 0, 0, 0));
    EXPECT_EQ(timing.idle_ms, 12);
  }
}

TEST(Breakdown, TakesCollectivesOutOfJobs) {
  const Plan plan{.ranks = {{.jobs = {{.job = {.kind = JobKind::kInputGrad}}}}}};
  const StepTiming timing =
      BreakDown({.whole = {0, 20},
                 .data = {-3, 1},
                 .tasks = {{2, 12}, {12, 13}, {14, 20}},
                 .collectives = {{{.job = 0, .span = {4, 9}}, 7},
                                 {{.group = GroupKind::kDataParallel, .job = 2, .span = {16, 20}}, 16}}},
                plan, 0);
  EXPECT_THAT(timing.compute, testing::ElementsAre(0, 0, 5, 0, 3));
  EXPECT_THAT(timing.exposed, testing::ElementsAre(0, 0, 0, 2, 4));
  EXPECT_EQ(timing.collective_wait_ms, 3);
  EXPECT_EQ(timing.data_wait_ms, 1);
  EXPECT_EQ(timing.idle_ms, 6);
}

// With F = 1, B = 2 and latency 0.5, the jobs on the path take 33, and the steps 41 and 36. Here all is
// times 4.
TEST(CriticalPath, GivesTheClosedForms) {
  for (const auto& [schedule, on_links] : {std::pair("1f1b", 32), {"eager1f1b", 12}}) {
    IdealRun run(schedule, 4, 8);
    run.latency = 2;
    const GridStep step = run.Measure();
    const std::vector<PathSegment> path = CriticalPath(run.profiled(), step);
    EXPECT_THAT(TimeByCause(path), testing::ElementsAre(132, on_links, 0, 0, 0, 0, 0));
    for (size_t i = 1; i < path.size(); ++i) EXPECT_EQ(path[i].span.start, path[i - 1].span.end);
  }
}

TEST(Diagnosis, NamesTheRankWhoseDataIsLate) {
  IdealRun run("1f1b", 3, 2);
  run.data_ms = 500;
  const GridStep step = run.Measure();
  EXPECT_EQ(run.Explain(step).findings[0].headline, "The reading of data by rank 1 on h bounds the step");
  EXPECT_EQ(BreakDown(step[1], run.layout.plans[0], 1).data_wait_ms, 500);
}

TEST(Diagnosis, BlamesSharedCoresForALinkUnlessItWasDelayed) {
  IdealRun run("1f1b", 4, 8);
  run.latency = 50;
  for (Placement& placement : run.placements) placement.run_cpus = 2;
  const GridStep step = run.Measure();
  EXPECT_EQ(run.Explain(step).findings[0].headline, "4 ranks share 2 cores on h, which bounds the step");

  ProfiledRun delayed = run.profiled();
  delayed.link_delay_ms = 45;
  const Diagnosis diagnosis = Diagnose(delayed, step, std::nullopt);
  EXPECT_EQ(diagnosis.findings[0].cause, Cause::kLink);
  EXPECT_EQ(diagnosis.findings.back().headline, "4 ranks share 2 cores on h");
}

TEST(Diagnosis, PredictsWhatItsFlagsThenGive) {
  IdealRun run("1f1b", 4, 8);
  run.slowness[2] = 2;
  run.latency = 1;
  run.spec.schedule.overlap = false;
  const GridStep step = run.Measure();
  const Diagnosis diagnosis = run.Explain(step);
  EXPECT_EQ(diagnosis.findings[0].headline, "Stage 2 (rank 2 on h) bounds the step");
  ASSERT_GE(diagnosis.changes.size(), 3);
  EXPECT_THAT(diagnosis.changes[0].flags, HasSubstr("--layer-split"));
  for (const FlagChange& change : diagnosis.changes) {
    IdealRun rerun = run;
    rerun.Apply(change.flags);
    EXPECT_NEAR(rerun.Simulated().step, change.step_ms, 0.1 * change.step_ms) << change.flags;
  }
}

TEST(Diagnosis, DoesNotSplitAfterOneSlowJob) {
  IdealRun run("fthenb", 4, 8);
  GridStep step = run.Measure();
  step[2].tasks[0].start -= 60;
  const Diagnosis diagnosis = run.Explain(step);
  ASSERT_FALSE(diagnosis.changes.empty());
  for (const FlagChange& change : diagnosis.changes) {
    IdealRun rerun = run;
    rerun.Apply(change.flags);
    EXPECT_EQ(std::ranges::min(rerun.spec.layer_split), std::ranges::max(rerun.spec.layer_split))
        << change.flags;
  }
}

TEST(Diagnosis, NamesOnlyFlagsThatFit) {
  IdealRun run("1f1b", 4, 8);
  run.latency = 8;
  const GridStep step = run.Measure();
  const int64_t now = run.layout.ArenaBytes(0);
  EXPECT_GT(run.Explain(step).changes[0].memory_bytes, now);
  for (int rank = 0; rank < 4; ++rank) run.budgets.push_back({"a limit", {rank}, now});
  const Diagnosis limited = run.Explain(step);
  ASSERT_FALSE(limited.changes.empty());
  for (const FlagChange& change : limited.changes) EXPECT_LE(change.memory_bytes, now) << change.flags;
}

TEST(LiveMemory, FillsTheSavedSlotsAndEmptiesAll) {
  for (const char* schedule : {"1f1b", "zb-h1", "fthenb"}) {
    IdealRun run(schedule, 3, 6);
    const GridStep step = run.Measure();
    const ProfiledRun profiled = run.profiled();
    for (int rank = 0; rank < 3; ++rank) {
      const std::vector<LiveBytes> levels = LiveMemory(profiled).Over(step[rank], rank);
      const MemoryUse& use = profiled.MemoryOf(rank);
      EXPECT_NEAR(std::ranges::max(levels, {}, &LiveBytes::activations).activations, use.activations, 16);
      EXPECT_LE(std::ranges::max(levels, {}, &LiveBytes::messages).messages, use.messages);
      EXPECT_EQ(levels.back().activations + levels.back().messages, 0);
    }
  }
}

}  // namespace
}  // namespace eagerpipe
