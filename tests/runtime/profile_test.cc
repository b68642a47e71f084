#include <set>
#include <thread>

#include "kernels/device/cpu_device.h"
#include "runtime/profile/diagnosis.h"
#include "runtime/profile/exchange.h"
#include "runtime/profile/profiler.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

// The breakdown and the diagnosis of real runs, with delays planted in them.
namespace eagerpipe {
namespace {

using testing::Contains;
using testing::HasSubstr;

// Long against all that a loaded machine adds to a model this small.
constexpr std::chrono::milliseconds kPlantedDelay(150);
constexpr double kPlantedMs = kPlantedDelay.count();

// Sleeps inside the ranges that `is_slow` picks.
class RangeDevice final : public CpuDevice {
 public:
  explicit RangeDevice(std::function<bool(const std::string&)> is_slow)
      : CpuDevice(1), is_slow_(std::move(is_slow)) {}

  std::unique_ptr<Stream> CreateStream(StreamPriority /*priority*/) override {
    return std::make_unique<RangeStream>(*this);
  }

 private:
  struct RangeStream final : CpuStream {
    explicit RangeStream(RangeDevice& of) : device(of) {}
    ~RangeStream() override { EXPECT_EQ(open, 0); }

    void BeginRange(const std::string& name) override {
      ++open;
      if (device.is_slow_(name)) Enqueue([] { std::this_thread::sleep_for(kPlantedDelay); });
    }
    void EndRange() override { EXPECT_GE(--open, 0); }

    RangeDevice& device;
    int open = 0;
  };

  std::function<bool(const std::string&)> is_slow_;
};

struct ProfiledTraining : Training {
  explicit ProfiledTraining(const Grid& grid) {
    spec.dp_size = grid.dp_size;
    spec.pp_size = grid.pp_size;
    spec.tp_size = grid.tp_size;
    SetKeys(spec.model, {{"intermediate_size", 44}, {"n_inner", 44}});
    spec.seq = 8;
    spec.micro_batches = 3;
    spec.schedule = {"1f1b"};
  }

  void SlowForwardsOn(int slow_rank) {
    open_device = [=](int rank) {
      return std::make_unique<RangeDevice>(
          [=](const std::string& name) { return rank == slow_rank && name[1] == 'F'; });
    };
  }

  // Of the last step.
  void Profile() {
    const TrainingRecord record = Run();
    const Layout layout = MakeLayout(spec, ClosestModel(DeviceInfo()), {}).value();
    const std::vector<Placement> placements(spec.grid().size(), {"here"});
    timings.resize(placements.size());
    OnRanks(spec.grid().size(), [&](Peers& peers) {
      Profiler profiler(spec.grid(), layout.plans, peers);
      profiler.Add(steps, 0, record.activities[peers.rank()].back());
      timings[peers.rank()] = profiler.Settle().value();
      const GridStep step = CollectStep(profiler.Latest(0), peers);
      if (peers.rank() == 0) diagnosis = Diagnose({spec, layout, placements}, step, std::nullopt);
    });
    for (size_t rank = 0; rank < timings.size(); ++rank) {
      const StepTiming& timing = timings[rank];
      EXPECT_NEAR(timing.compute_ms + timing.exposed_comm_ms + timing.idle_ms,
                  record.activities[rank].back().step_ms, 1e-3);
    }
  }

  std::vector<StepTiming> timings;
  Diagnosis diagnosis;
};

TEST(PlantedDelay, InOneLinkIsExposedCommunicationAtItsEndsAlone) {
  ProfiledTraining training({.pp_size = 4});
  training.transport.connect = [](const LinkEnd& end) {
    return StagedTransport(end.peers.rank() == 1 && end.peer == 2 ? kPlantedDelay : Seconds(0)).connect(end);
  };
  training.Profile();
  for (const int rank : {1, 2})
    EXPECT_GT(training.timings[rank].exposed[static_cast<int>(Traffic::kActivations)], 0.8 * kPlantedMs);
  for (const int rank : {0, 3}) {
    EXPECT_GT(training.timings[rank].idle_ms, 0.8 * kPlantedMs);
    EXPECT_LT(training.timings[rank].exposed_comm_ms, training.timings[rank].idle_ms);
  }
  EXPECT_EQ(training.diagnosis.findings[0].headline,
            "The link from rank 1 on here to rank 2 on here bounds the step");
  EXPECT_GE((training.diagnosis.measured.links[{1, 2}]), kPlantedMs);
}

TEST(PlantedDelay, InOneStageIsItsNeighboursIdleTime) {
  ProfiledTraining training({.pp_size = 3});
  training.SlowForwardsOn(1);
  training.Profile();
  EXPECT_GE(training.timings[1].compute[static_cast<int>(ComputeKind::kForward)], 3 * kPlantedMs);
  for (const int rank : {0, 2}) {
    EXPECT_GT(training.timings[rank].idle_ms, 2 * kPlantedMs);
    EXPECT_LT(training.timings[rank].exposed_comm_ms, training.timings[rank].idle_ms / 2);
  }
  EXPECT_EQ(training.diagnosis.findings[0].headline, "Stage 1 (rank 1 on here) bounds the step");
  EXPECT_THAT(training.diagnosis.findings[0].text, HasSubstr("which idle for it"));
}

// Rank 6 shares its layers with rank 7, and its gradients with rank 4.
TEST(PlantedDelay, InOneRankOfAGridIsWaitingInItsGroups) {
  ProfiledTraining training({.dp_size = 2, .pp_size = 2, .tp_size = 2});
  SetKeys(training.spec.model, {{"num_hidden_layers", 1}});
  training.spec.micro_batches = 4;
  training.SlowForwardsOn(6);
  training.Profile();
  EXPECT_GT(training.timings[7].collective_wait_ms, 2 * kPlantedMs);
  EXPECT_LT(training.timings[7].compute_ms, training.timings[6].compute_ms - 2 * kPlantedMs);
  EXPECT_GT(training.timings[4].idle_ms, 2 * kPlantedMs);
  for (const StepTiming& timing : training.timings) {
    EXPECT_GT(timing.exposed[static_cast<int>(Traffic::kTensorParallel)], 0);
    EXPECT_GT(timing.exposed[static_cast<int>(Traffic::kDataParallel)], 0);
  }
  const auto stage = std::ranges::find(training.diagnosis.findings, Cause::kStage, &Finding::cause);
  ASSERT_NE(stage, training.diagnosis.findings.end());
  EXPECT_THAT(stage->headline, HasSubstr("Stage 1 (rank 6 on here)"));
  EXPECT_THAT(stage->text, HasSubstr("look at its device"));
}

TEST(Ranges, NameStepsJobsTransfersAndCollectives) {
  ProfiledTraining training({.dp_size = 2, .pp_size = 2});
  std::set<std::string> names;  // rank 0's
  training.open_device = [&](int rank) {
    return std::make_unique<RangeDevice>([&names, rank](const std::string& name) {
      if (rank == 0) names.insert(name);
      return false;
    });
  };
  training.Run();
  for (const char* name : {"0F2", "0B0", "send activation 0F1", "receive gradient 1B2", "reduce 0B2.0",
                           "all-gather", "in step 2", "update"})
    EXPECT_THAT(names, Contains(name));
}

TEST(Exchange, AlignsClocksAndFindsTheLatestAtAnySize) {
  for (const int ranks : {1, 2, 3, 6, 9}) {
    OnRanks(ranks, [=](Peers& peers) {
      EXPECT_EQ(OffsetToFirstRank(peers, HostMilliseconds, ""), 0);
      const double skew = 1e6 * peers.rank() * (peers.rank() % 2 == 0 ? 1 : -1);
      EXPECT_NEAR(OffsetToFirstRank(peers, [=] { return HostMilliseconds() + skew; }, ""), -skew, 200);

      std::vector<RankMoment> moments(ranks, {0, peers.rank()});
      moments[peers.rank()].time = 5;
      KeepLatest(peers, {.count = ranks}, moments, "");
      for (int rank = 0; rank < ranks; ++rank) EXPECT_EQ(moments[rank].rank, rank);
    });
  }
}

// Like a GPU's, its events know only a clock of their own. Each is reached `backlog` after it was enqueued.
struct ForeignClock final : CpuDevice, CpuStream {
  struct ForeignEvent final : Event {
    bool Done() const override { return true; }
    double MillisecondsSince(const Event& earlier) const override {
      return time - static_cast<const ForeignEvent&>(earlier).time;
    }
    double time = 0;
  };

  ForeignClock() : CpuDevice(1) {}
  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<ForeignEvent>(); }
  void Record(Event& event) override {
    static_cast<ForeignEvent&>(event).time = HostMilliseconds() + backlog - 12345;
  }

  double backlog = 0;
};

TEST(StepClock, FindsTheHostsTimeOfADeviceWithItsOwnClock) {
  ForeignClock device;
  StepClock clock(device, device, 0);
  const double before = HostMilliseconds();
  device.backlog = -5000;
  clock.Restart();
  for (const auto& [moment, backlog] : {std::pair(StepClock::kNormStarted, 3000),
                                        {StepClock::kNormFinished, 3000},
                                        {StepClock::kUpdateStarted, 0},
                                        {StepClock::kUpdateFinished, 4000}}) {
    device.backlog = backlog;
    clock.Mark(moment);
  }
  const double taken = HostMilliseconds() - before;
  Activity activity;
  clock.Finish(activity);
  EXPECT_NEAR(activity.host_start, before - 5000, taken + 1e-3);
}

TEST(Profiler, KeepsABoundedSampleOfALongRun) {
  constexpr int kSteps = 5 * Profiler::kSampledSteps;
  const std::vector<Plan> plans = {{.ranks = {{}}}};
  OnRanks(1, [&](Peers& peers) {
    Profiler profiler({}, plans, peers);
    for (int step = 1; step <= kSteps; ++step) {
      profiler.Add(step, 0, {.step_ms = static_cast<double>(step)});
      profiler.Settle();
    }
    EXPECT_EQ(profiler.Timings(0, 0).size(), Profiler::kSampledSteps);
    EXPECT_EQ(profiler.Recent(0, 0).size(), Profiler::kRecentSteps);
    EXPECT_NEAR(MedianStep(profiler.Timings(0, 2)).step_ms, kSteps / 2.0, 0.03 * kSteps);
  });
}

}  // namespace
}  // namespace eagerpipe
