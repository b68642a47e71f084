#include "scheduler/builtin_schedules.h"

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <utility>

namespace eagerpipe {
namespace {

constexpr JobKind kF = JobKind::kForward, kB = JobKind::kBackward, kI = JobKind::kInputGrad,
                  kW = JobKind::kWeightGrad;

// Writes one rank's jobs: each is the next turn of its stage and kind. Those past the last micro-batch
// are left out, which cannot make a pattern hang, so a pattern may pretend to have more.
class JobWriter {
 public:
  explicit JobWriter(Schedule& schedule)
      : turns_(schedule.units()), slices_(schedule.slices), jobs_(schedule.jobs.emplace_back()) {}

  void Add(int stage, JobKind kind) {
    const int turn = written_[{stage, kind}]++;
    if (turn < turns_) jobs_.push_back(Job::AtTurn(stage, kind, turn, slices_));
  }

  void Repeat(int times, std::initializer_list<std::pair<int, JobKind>> pattern) {
    for (int i = 0; i < times; ++i) {
      for (const auto& [stage, kind] : pattern) Add(stage, kind);
    }
  }

 private:
  int turns_, slices_;
  std::vector<Job>& jobs_;
  std::map<std::pair<int, JobKind>, int> written_;
};

// With a `weight_lag`, B is split and a stage's W jobs trail its I jobs by that times its number.
Schedule WarmUpThenAlternate(const ScheduleSize& size, const std::function<int(int stage)>& warm_up,
                             std::optional<int> weight_lag = std::nullopt) {
  Schedule schedule{.micro_batches = size.micro_batches, .slices = size.slices};
  const int count = schedule.units();
  for (int stage = 0; stage < size.ranks; ++stage) {
    schedule.stage_rank.push_back(stage);
    JobWriter writer(schedule);
    writer.Repeat(warm_up(stage) + size.slices - 1, {{stage, kF}});
    if (weight_lag) {
      writer.Repeat(*weight_lag * stage, {{stage, kI}, {stage, kF}});
      writer.Repeat(count, {{stage, kI}, {stage, kW}, {stage, kF}});
    } else {
      writer.Repeat(count, {{stage, kB}, {stage, kF}});
    }
  }
  return schedule;
}

}  // namespace

Schedule FThenB(const ScheduleSize& size) {
  return WarmUpThenAlternate(size, [&](int) { return size.micro_batches * size.slices; });
}

Schedule OneFOneB(const ScheduleSize& size) {
  return WarmUpThenAlternate(size, [&](int stage) { return size.ranks - stage; });
}

Schedule Eager1F1B(const ScheduleSize& size) {
  return WarmUpThenAlternate(size, [&](int stage) { return 2 * (size.ranks - stage) - 1; });
}

Schedule ZeroBubbleH1(const ScheduleSize& size) {
  return WarmUpThenAlternate(size, [&](int stage) { return size.ranks - stage; }, 1);
}

Schedule ZeroBubbleH2(const ScheduleSize& size) {
  return WarmUpThenAlternate(size, [&](int stage) { return 2 * (size.ranks - stage) - 1; }, 2);
}

std::vector<int> LoopPlacement(int ranks, int stages_per_rank) {
  std::vector<int> stage_rank(static_cast<size_t>(ranks) * stages_per_rank);
  for (int stage = 0; stage < std::ssize(stage_rank); ++stage) stage_rank[stage] = stage % ranks;
  return stage_rank;
}

std::vector<int> VPlacement(int ranks, int stages_per_rank) {
  std::vector<int> stage_rank = LoopPlacement(ranks, stages_per_rank);
  for (int first = ranks; first < std::ssize(stage_rank); first += 2 * ranks)
    std::reverse(&stage_rank[first], &stage_rank[first] + ranks);
  return stage_rank;
}

Schedule Interleaved(const ScheduleSize& size) {
  const int ranks = size.ranks, chunks = size.stages_per_rank;
  const int jobs_each_way = (size.micro_batches + ranks - 1) / ranks * ranks * chunks;
  Schedule schedule{.micro_batches = size.micro_batches, .stage_rank = LoopPlacement(ranks, chunks)};
  for (int rank = 0; rank < ranks; ++rank) {
    JobWriter writer(schedule);
    const int warm_up = 2 * (ranks - 1 - rank) + (chunks - 1) * ranks;
    // A rank stays on one of its stages for P micro-batches, then moves to the next.
    for (int i = 0; i < warm_up + jobs_each_way; ++i) {
      writer.Add(i / ranks % chunks * ranks + rank, kF);
      if (i >= warm_up) writer.Add((chunks - 1 - (i - warm_up) / ranks % chunks) * ranks + rank, kB);
    }
  }
  return schedule;
}

Schedule ZeroBubbleV(const ScheduleSize& size) {
  const int ranks = size.ranks, count = std::max(size.micro_batches, 2 * ranks - 1);
  Schedule schedule{.micro_batches = size.micro_batches, .stage_rank = VPlacement(ranks, 2)};
  for (int rank = 0; rank < ranks; ++rank) {
    const int down = rank, up = 2 * ranks - 1 - rank;
    JobWriter writer(schedule);
    writer.Repeat(2 * (ranks - rank) - 1, {{down, kF}});
    writer.Repeat(rank, {{up, kF}, {down, kF}});
    writer.Repeat(ranks - rank, {{up, kF}, {up, kI}, {up, kW}});
    writer.Repeat(count - ranks, {{down, kF}, {down, kI}, {down, kW}, {up, kF}, {up, kI}, {up, kW}});
    writer.Repeat(rank, {{down, kI}, {up, kI}});
    writer.Repeat(ranks - rank, {{down, kI}, {down, kW}});
    writer.Repeat(rank, {{up, kW}, {down, kW}});
  }
  return schedule;
}

}  // namespace eagerpipe
