#include "runtime/profile/measured_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "runtime/base/median.h"

namespace eagerpipe {
namespace {

double TimeWithoutWaits(const RankStep& step, int task) {
  double time = LengthOf(step.tasks[task]);
  for (const AlignedCollective& collective : step.CollectivesIn(task))
    time -= collective.wire_start - collective.span.start;
  return time;
}

void AddCostsOfRank(const ProfiledRun& run, const RankStep& step, int rank, Costs& costs) {
  struct Totals {
    StageCost fit{0, 0, 0};
    int whole_backwards = 0, matmul_jobs = 0;  // B jobs; W jobs that are not merged into another
  };
  std::map<int, Totals> stages;
  const RankPlan& mine = run.PlanOf(rank);
  for (int position = 0; position < step.norm(); ++position) {
    const Job& job = mine.jobs[position].job;
    Totals& totals = stages[job.stage];
    totals.fit.AddToFit(job, TimeWithoutWaits(step, position) / run.spec.micro_batches);
    totals.whole_backwards += job.kind == JobKind::kBackward ? 1 : 0;
    totals.matmul_jobs += job.kind == JobKind::kWeightGrad && mine.jobs[position].merged > 0 ? 1 : 0;
  }
  const auto units = static_cast<double>(run.spec.units());
  for (const auto& [stage, totals] : stages) {
    StageCost& cost = costs.stages[stage] = totals.fit;
    cost.merge_saving = cost.weight_grad *= units / std::max(1, totals.matmul_jobs);
    cost.input_grad = std::max(0.0, cost.input_grad - totals.whole_backwards * cost.weight_grad / units);
    cost.LimitGrowth();
  }
  costs.updates[run.PipelineRank(rank)] =
      TimeWithoutWaits(step, step.norm()) + TimeWithoutWaits(step, step.update());
  for (size_t i = 0; i < mine.transfers.size(); ++i) {
    const Transfer& reduce = run.plan().transfers[mine.transfers[i]];
    if (reduce.is_grad_reduce())
      costs.grad_reduces[mine.jobs[reduce.send_after].job.stage][reduce.piece] =
          LengthOf(step.transfers[i].wire);
  }
}

// The relative standard error of a rank's time for a micro-batch. W jobs are left out, since merging them
// makes them differ by design.
double NoiseOf(const ProfiledRun& run, const RankStep& step, int rank) {
  std::vector<double> times(run.spec.micro_batches);
  for (int position = 0; position < step.norm(); ++position) {
    const Job& job = run.PlanOf(rank).jobs[position].job;
    if (job.kind != JobKind::kWeightGrad) times[job.micro_batch] += TimeWithoutWaits(step, position);
  }
  const auto count = static_cast<double>(times.size());
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / count;
  double squares = 0;
  for (const double time : times) squares += (time - mean) * (time - mean);
  return count > 1 && mean > 0 ? std::sqrt(squares / (count - 1) / count) / mean : 0;
}

// Messages that waited for their buffer may have come part of the way unseen, so they count only if all did.
void AddLinksInto(const ProfiledRun& run, const RankStep& step, int rank, std::map<Route, double>& links) {
  std::map<Route, std::array<std::vector<double>, 2>> latencies;
  for (size_t i = 0; i < step.transfers.size(); ++i) {
    const Transfer& transfer = run.plan().transfers[run.PlanOf(rank).transfers[i]];
    if (transfer.to != run.PipelineRank(rank) || !transfer.source.exists()) continue;
    const AlignedTransfer& timed = step.transfers[i];
    latencies[{run.PeerOf(rank, transfer), rank}][timed.waited_for_buffer ? 1 : 0].push_back(timed.latency);
  }
  for (const auto& [route, samples] : latencies)
    links[route] = LowerMedian(samples[samples[0].empty() ? 1 : 0]);
}

}  // namespace

double MeasuredCosts::Corrected(double simulated) const {
  return simulated_ms > step_ms ? simulated * step_ms / simulated_ms : simulated + step_ms - simulated_ms;
}

MeasuredCosts CostsOfStep(const ProfiledRun& run, const GridStep& step,
                          const std::vector<PathSegment>& path) {
  MeasuredCosts measured{.costs = run.layout.costs, .step_ms = LengthOf(step[0].whole)};
  for (int rank = 0; rank < std::ssize(step); ++rank) {
    double& time = measured.compute_ms.emplace_back();
    for (int position = 0; position < step[rank].norm(); ++position) {
      time += LengthOf(step[rank].tasks[position]);
      for (const AlignedCollective& collective : step[rank].CollectivesIn(position))
        time -= LengthOf(collective.span);
    }
    AddLinksInto(run, step[rank], rank, measured.links);
  }
  for (int pipeline_rank = 0; pipeline_rank < run.spec.pp_size; ++pipeline_rank) {
    const Members sharers = run.spec.grid().StageGroupOf(run.Neighbour(0, pipeline_rank));
    const int slowest = std::ranges::max(std::views::iota(sharers.first, sharers.first + sharers.count), {},
                                         [&](int rank) { return measured.compute_ms[rank]; });
    AddCostsOfRank(run, step[slowest], slowest, measured.costs);
    measured.noise.push_back(NoiseOf(run, step[slowest], slowest));
  }

  const auto causes = TimeByCause(path);
  const double target =
      measured.step_ms - causes[static_cast<int>(Cause::kData)] - causes[static_cast<int>(Cause::kHost)];
  double low = measured.links.empty() ? 0 : measured.links.begin()->second, high = low;
  for (const auto& [route, latency] : measured.links) {
    low = std::min(low, latency);
    high = std::max(high, latency);
  }
  constexpr int kHalvings = 8;
  for (int halving = 0; halving < kHalvings; ++halving) {
    measured.costs.latency = (low + high) / 2;
    measured.simulated_ms = Simulate(run.plan(), measured.costs, Rules::kSlots).value().step;
    (measured.simulated_ms < target ? low : high) = measured.costs.latency;
  }
  return measured;
}

}  // namespace eagerpipe
