#include "runtime/profile/fitted_machine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/median.h"

namespace eagerpipe {
namespace {

double TotalOf(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

double RatioOr1(double measured, double modelled) {
  return modelled > 0 && measured > 0 ? measured / modelled : 1;
}

// By stage, a micro-batch's or a slice's mean time in F jobs, in B and I jobs, and in W jobs.
std::vector<StageCost> MeanJobTimes(const Plan& plan, const Costs& costs) {
  const Timeline timeline = Simulate(plan, costs, Rules::kDataFlow).value();
  std::vector<StageCost> means(plan.stages(), {0, 0, 0});
  for (size_t rank = 0; rank < plan.ranks.size(); ++rank) {
    for (size_t position = 0; position < plan.ranks[rank].jobs.size(); ++position) {
      const Job& job = plan.ranks[rank].jobs[position].job;
      StageCost& mean = means[job.stage];
      (job.IsForward()           ? mean.forward
       : job.ComputesInputGrad() ? mean.input_grad
                                 : mean.weight_grad) +=
          LengthOf(timeline.jobs[rank][position]) / plan.units();
    }
  }
  return means;
}

// Scales every layer's costs by the median ratio of measured to modelled time, over the stages that hold
// transformer blocks and no head. If the schedule has no W jobs, W is scaled as B is.
void FitBlocks(const Staging& staging, const std::vector<StageCost>& measured,
               const std::vector<StageCost>& modelled, MachineCosts& machine) {
  std::vector<int> of_blocks;
  for (int stage = 0; stage + 1 < staging.stages(); ++stage) {
    if (staging.cuts[stage + 1] > std::max(1, staging.cuts[stage])) of_blocks.push_back(stage);
  }
  if (of_blocks.empty()) of_blocks.push_back(staging.stages() - 1);
  const auto factor = [&](double StageCost::* part, double otherwise) {
    std::vector<double> ratios;
    for (const int stage : of_blocks) {
      if (modelled[stage].*part > 0) ratios.push_back(measured[stage].*part / modelled[stage].*part);
    }
    return ratios.empty() ? otherwise : LowerMedian(ratios);
  };
  const double forward = factor(&StageCost::forward, 1), input_grad = factor(&StageCost::input_grad, 1),
               weight_grad = factor(&StageCost::weight_grad, input_grad);
  for (StageCost& layer : machine.layers) {
    layer = {forward * layer.forward,         input_grad * layer.input_grad,
             weight_grad * layer.weight_grad, weight_grad * layer.merge_saving,
             forward * layer.forward_growth,  input_grad * layer.input_grad_growth};
  }
}

void FitUpdatesAndGradReduces(const Costs& measured, const Costs& modelled, MachineCosts& machine) {
  const auto grad_reduces_ms = [](const Costs& costs) {
    return std::transform_reduce(costs.grad_reduces.begin(), costs.grad_reduces.end(), 0.0, std::plus(),
                                 TotalOf);
  };
  machine.update_per_parameter *= RatioOr1(TotalOf(measured.updates), TotalOf(modelled.updates));
  machine.dp_ms_per_byte *= RatioOr1(grad_reduces_ms(measured), grad_reduces_ms(modelled));
}

}  // namespace

FittedMachine FitMachine(const ProfiledRun& run, const MeasuredCosts& measured) {
  const Staging& staging = run.layout.staging;
  FittedMachine fitted{run.layout.machine};
  MachineCosts& machine = fitted.machine;
  const auto model = [&] { return MeanJobTimes(run.plan(), StagingCosts(run.spec, machine).Of(staging)); };
  const std::vector<StageCost> actual = MeanJobTimes(run.plan(), measured.costs);
  machine.latency = measured.costs.latency;
  FitUpdatesAndGradReduces(measured.costs, run.layout.costs, machine);
  FitBlocks(staging, actual, model(), machine);

  // The last stage's remaining error goes to the head, up to this factor; any more counts as a slow rank.
  constexpr double kMostHeadError = 3;
  StageCost& head = machine.layers.back();
  const double left = head.total() + actual.back().total() - model().back().total();
  head.Scale(std::clamp(left / std::max(head.total(), 1e-9), 1 / kMostHeadError, kMostHeadError));

  const std::vector<StageCost> modelled = model();
  std::vector<double> taken(run.spec.pp_size), expected(run.spec.pp_size);
  for (int stage = 0; stage < staging.stages(); ++stage) {
    taken[staging.stage_rank[stage]] += actual[stage].total();
    expected[staging.stage_rank[stage]] += modelled[stage].total();
  }
  const double too_light_to_tell = 0.1 * TotalOf(expected) / run.spec.pp_size;
  for (int rank = 0; rank < run.spec.pp_size; ++rank) {
    // A split that followed noise would gain nothing in the next step.
    const double ratio = RatioOr1(taken[rank], expected[rank]);
    const bool is_clear =
        expected[rank] > too_light_to_tell && std::abs(1 - 1 / ratio) > 3 * measured.noise[rank];
    fitted.slowness.push_back(is_clear ? ratio : 1);
  }
  return fitted;
}

double FittedMachine::StepOf(const Layout& layout, int plan_index) const {
  Costs costs = layout.costs;
  for (int stage = 0; stage < layout.staging.stages(); ++stage)
    costs.stages[stage].Scale(slowness[layout.staging.stage_rank[stage]]);
  return Simulate(layout.plans[plan_index], costs, Rules::kSlots).value().step;
}

// The partitioner takes ranks to be alike, so this limits each stage's time on its own rank, and bisects on
// that limit.
Cuts FittedMachine::EvenCuts(const RunSpec& spec, const std::vector<int>& stage_rank) const {
  constexpr int kHalvings = 12;
  const std::vector<double> times = StagingCosts(spec, machine).LayerTimes(spec.recompute_mode());
  std::vector<double> before(times.size() + 1);
  std::partial_sum(times.begin(), times.end(), before.begin() + 1);
  const auto within = [&](double limit) {
    return Partition(times, static_cast<int>(stage_rank.size()), [&](int stage, int begin, int end) {
      return (before[end] - before[begin]) * slowness[stage_rank[stage]] <= limit;
    });
  };
  double low = 0, high = 1.01 * before.back() * std::ranges::max(slowness);
  Cuts best = within(high).value();
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double limit = (low + high) / 2;
    const std::optional<Cuts> cuts = within(limit);
    (cuts ? high : low) = limit;
    best = cuts.value_or(best);
  }
  return best;
}

}  // namespace eagerpipe
