// The public API, on two MPI ranks.
#include <eagerpipe.h>
#include <glog/logging.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>
#include <thread>

namespace eagerpipe::api {
namespace {

using testing::HasSubstr;

int WorldRank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

Trainer Tiny(const std::string& more_flags = "", MPI_Comm communicator = MPI_COMM_WORLD) {
  std::istringstream text(
      "--model tiny --mock-data --device cpu --seq-length 8 --micro-batches 2 --train-iters 3 "
      "--deterministic " +
      more_flags);
  return {communicator, {std::istream_iterator<std::string>(text), {}}};
}

std::vector<double> Losses(Trainer trainer) {
  while (trainer.running()) trainer.Step();
  EXPECT_EQ(trainer.Finish(), Ending::kDone);
  std::vector<double> losses;
  for (const StepRecord& record : trainer.records()) {
    losses.push_back(record.loss);
    const Breakdown parts = record.breakdown.value();
    EXPECT_NEAR(parts.compute_ms + parts.exposed_comm_ms + parts.idle_ms, record.step_ms, 1e-6);
  }
  return losses;
}

std::string ErrorFrom(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

Schedule OneAtATime(const ScheduleSize& size) {
  Schedule jobs(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) {
    for (int batch = 0; batch < size.micro_batches; ++batch)
      jobs[rank].insert(jobs[rank].end(), {{rank, Pass::kForward, batch}, {rank, Pass::kBackward, batch}});
  }
  return jobs;
}

TEST(LibraryTest, TrainersInTurnAndSideBySideEqualOneRank) {
  const std::vector<double> alone = Losses(Tiny("", MPI_COMM_SELF));
  ASSERT_EQ(alone.size(), 3);
  Trainer first = Tiny(), second = Tiny("--schedule zb-h1");
  for (const double loss : alone) {
    EXPECT_EQ(first.Step().loss, loss);
    EXPECT_EQ(second.Step().loss, loss);
  }
  EXPECT_NE(first.output_dir(), second.output_dir());
  EXPECT_THAT(ErrorFrom([&] { first.Step(); }), HasSubstr("no more steps"));
  first.Finish();
  EXPECT_THAT(ErrorFrom([&] { first.Finish(); }), HasSubstr("once"));
  EXPECT_TRUE(std::filesystem::exists(first.output_dir() / "summary.json"));
}

TEST(LibraryTest, RecordsFollowTheFlags) {
  const StepRecord record = Tiny("--lr 0.5 --lr-warmup-iters 4 --split 9,1 --eval-interval 1").Step();
  EXPECT_EQ(record.step, 1);
  EXPECT_EQ(record.lr, 0.125);
  EXPECT_EQ(record.consumed_tokens, 16);
  EXPECT_TRUE(record.val_loss.has_value());
  EXPECT_TRUE(record.initial_val_loss.has_value());
  EXPECT_NE(record.initial_val_loss, record.val_loss);
  EXPECT_DOUBLE_EQ(record.tokens_per_s * record.step_ms, 16e3);
}

TEST(LibraryTest, PoolsThatStartTogetherGetTheirOwnFolders) {
  MPI_Barrier(MPI_COMM_WORLD);
  std::array<size_t, 2> folders{};
  const size_t mine = hash_value(Tiny("", MPI_COMM_SELF).output_dir());
  MPI_Allgather(&mine, sizeof(mine), MPI_BYTE, folders.data(), sizeof(mine), MPI_BYTE, MPI_COMM_WORLD);
  EXPECT_NE(folders[0], folders[1]);
}

TEST(LibraryTest, ATrainerMayFinishEarlyOrBeDroppedWhileItSaves) {
  const std::string flags = "--save early --load early";
  Trainer finished = Tiny(flags);
  finished.Step();
  EXPECT_EQ(finished.Finish(), Ending::kDone);
  EXPECT_EQ(Tiny(flags + " --save-interval 1").Step().step, 2);
  const std::vector<double> unbroken = Losses(Tiny());
  EXPECT_THAT(Losses(Tiny(flags)), testing::ElementsAre(unbroken[1], unbroken[2]));
}

TEST(LibraryTest, TimeBetweenCallsIsTheCallers) {
  Trainer trainer = Tiny("--timeout-s 2", MPI_COMM_SELF);
  std::this_thread::sleep_for(std::chrono::milliseconds(3200));  // the watchdog would have ended the process
  EXPECT_EQ(trainer.Step().step, 1);
}

TEST(LibraryTest, ASignalStopsOneRunAndTheHandlerComesBack) {
  static volatile std::sig_atomic_t handled = 0;
  std::signal(SIGUSR1, [](int) { handled = 1; });
  const std::string flags = "--save signalled --load signalled";
  Trainer trainer = Tiny(flags);
  if (WorldRank() == 1) std::raise(SIGUSR1);
  while (trainer.running()) trainer.Step();
  EXPECT_EQ(trainer.Finish(), Ending::kInterrupted);
  EXPECT_EQ(trainer.records().size(), 1);
  EXPECT_EQ(Losses(Tiny(flags)).size(), 2);
  EXPECT_EQ(handled, 0);
  std::raise(SIGUSR1);
  EXPECT_EQ(handled, 1);
}

TEST(LibraryTest, OneRanksMistakeIsThrownOnAll) {
  EXPECT_THAT(ErrorFrom([] { Tiny(WorldRank() == 1 ? "--lrr 1" : ""); }),
              HasSubstr("rank 1: unknown flag --lrr"));
  EXPECT_THAT(ErrorFrom([] { Tiny("", MPI_COMM_NULL); }), HasSubstr("MPI_COMM_NULL"));
}

TEST(LibraryTest, GlogStaysTheProgramsOwn) {
  FLAGS_v = -1;
  Tiny();
  EXPECT_EQ(FLAGS_v, -1);
  EXPECT_THAT(ErrorFrom([] { Tiny("--log-dir logs"); }), HasSubstr("FLAGS_log_dir"));
}

TEST(LibraryTest, WrongSchedulesAreRefusedOnAllRanks) {
  const std::vector<std::pair<std::string, std::function<void(Schedule&)>>> faults = {
      {"job 1B1 is missing", [](Schedule& jobs) { jobs[1].pop_back(); }},
      {"would hang", [](Schedule& jobs) { std::swap(jobs[1][1], jobs[1][2]); }},
      {"job -1F0 on rank 0 has a negative number", [](Schedule& jobs) { jobs[0][0].stage = -1; }},
      {"passes the limit", [](Schedule& jobs) { jobs[0][0].stage = 1 << 30; }},
      {"gives rank 1 no jobs", [](Schedule& jobs) { jobs[1].clear(); }},
      {"is for 1 ranks", [](Schedule& jobs) { jobs.pop_back(); }},
      {"different models or plans",
       [](Schedule& jobs) {
         if (WorldRank() == 1) std::swap(jobs[0][1], jobs[0][2]);
       }},
      {"it threw: not today", [](Schedule&) {
         if (WorldRank() == 1) throw std::logic_error("not today");
       }}};
  for (size_t i = 0; i < faults.size(); ++i) {
    const std::string name = "wrong" + std::to_string(i);
    RegisterSchedule(name, [spoil = faults[i].second](const ScheduleSize& size) {
      Schedule jobs = OneAtATime(size);
      spoil(jobs);
      return jobs;
    });
    EXPECT_THAT(ErrorFrom([&] { Tiny("--schedule " + name); }), HasSubstr(faults[i].first));
  }
  EXPECT_EQ(Losses(Tiny("--schedule auto")), Losses(Tiny()));
}

TEST(LibraryTest, AScheduleNeedsANameOfItsOwn) {
  for (const char* name : {"1F1B", "Auto", "", "mine.csv"})
    EXPECT_THAT(ErrorFrom([&] { RegisterSchedule(name, OneAtATime); }), HasSubstr("named"));
}

}  // namespace
}  // namespace eagerpipe::api

int main(int argc, char** argv) {
  using namespace eagerpipe::api;
  google::InitGoogleLogging(argv[0]);
  testing::InitGoogleTest(&argc, argv);
  EXPECT_THAT(ErrorFrom([] { Tiny(); }), HasSubstr("MPI is not running"));

  MPI_Init(nullptr, nullptr);
  int job = getpid();
  MPI_Bcast(&job, 1, MPI_INT, 0, MPI_COMM_WORLD);
  const auto folder = std::filesystem::temp_directory_path() / ("eagerpipe-library-" + std::to_string(job));
  std::filesystem::create_directories(folder);
  std::filesystem::current_path(folder);
  const int code = RUN_ALL_TESTS();

  const Trainer outlives_mpi = Tiny();
  MPI_Barrier(MPI_COMM_WORLD);
  if (WorldRank() == 0) std::filesystem::remove_all(folder);
  MPI_Finalize();
  return code;
}
