#include "runtime/planner/measure_costs.h"

#include <glog/logging.h>

#include <algorithm>
#include <chrono>

#include "models/layers/declaration.h"
#include "runtime/base/status.h"
#include "runtime/engine/trainer.h"

namespace eagerpipe {
namespace {

// Adds the mean of one step of each plan to `totals`. The first micro-batches overwrite gradients, and are
// counted like the rest.
void TimeSampleSteps(Trainer& trainer, const Layout& layout, MachineCosts& totals) {
  const auto plans = static_cast<int>(layout.plans.size());
  for (int plan_index = 0; plan_index < plans; ++plan_index) {
    const bool in_pairs = plan_index == 1;
    trainer.Step(1, 0, plan_index);
    const Activity& activity = trainer.FinishStep();
    for (const Span& span : {activity.norm, activity.update})
      totals.update_per_parameter += (span.end - span.start) / plans;
    const std::vector<Job>& jobs = layout.schedules[plan_index].jobs[0];
    for (size_t i = 0; i < jobs.size(); ++i) {
      const double time = activity.jobs[i].end - activity.jobs[i].start;
      StageCost& cost = totals.layers[jobs[i].stage];
      if (jobs[i].kind != JobKind::kWeightGrad) {
        cost.AddToFit(jobs[i], time / plans);
        continue;
      }
      if (!in_pairs) cost.AddToFit(jobs[i], time);
      // Every second job is merged, so each of those saves twice the mean difference between the plans.
      if (plans > 1) cost.merge_saving += 2 * (in_pairs ? -time : time);
    }
  }
}

// Mean times over at least one step of each plan, and at least `duration`.
MachineCosts TimeSample(Trainer& trainer, const RunSpec& sample, const Layout& layout, Peers& peers,
                        Seconds duration) {
  MachineCosts means;
  means.layers.assign(sample.model.layers(), {0, 0, 0});
  int rounds = 0;
  const auto end = std::chrono::steady_clock::now() + duration;
  for (double out_of_time = 0; out_of_time == 0; ++rounds) {
    TimeSampleSteps(trainer, layout, means);
    out_of_time = std::chrono::steady_clock::now() < end ? 0 : 1;
    peers.Sum({&out_of_time, 1}, "while timing layers");
  }
  means.update_per_parameter /=
      static_cast<double>(rounds * std::max<int64_t>(CountTrainedParameters(sample.model), 1)) /
      sample.tp_size;
  for (StageCost& cost : means.layers) cost.Scale(1.0 / rounds / sample.micro_batches);
  // The head's forward job is empty, so it took what a job costs whatever its layers.
  const double per_job = means.layers.back().forward;
  for (StageCost& cost : means.layers) {
    for (double* time : {&cost.forward, &cost.input_grad, &cost.weight_grad})
      *time = std::max(0.0, *time - per_job);
  }
  return means;
}

// Of all but the embedding and the head.
double BlockTime(const MachineCosts& costs) {
  double time = 0;
  for (size_t layer = 1; layer + 1 < costs.layers.size(); ++layer) time += costs.layers[layer].total();
  return time;
}

// Its `layers` are the sample's, with the head's time for the whole vocabulary.
absl::StatusOr<MachineCosts> MeasureSample(const RunSpec& spec, const TimingSample& timed, int sharers,
                                           const KernelChoices& kernels, const Transport& transport,
                                           Peers& peers, Device& device) {
  const RunSpec& sample = timed.spec;
  const Layout& layout = timed.layout;
  VLOG(1) << "rank " << peers.rank() << ": timing " << sample.model.layers() << " layers in an arena of "
          << layout.ArenaBytes(0) << " bytes";
  const auto alone = CreateSubgroup(peers.group(), spec.grid().TpGroupOf(peers.rank()));
  Peers self(*alone, Seconds(3600));
  self.SetSpinning(spec.device == DeviceKind::kCuda);
  Communicators communicators(sample, transport, self, device);
  const absl::StatusOr<std::unique_ptr<Trainer>> trainer =
      Trainer::Create(sample, layout, {.kernels = kernels}, communicators, self, device);
  EP_RETURN_IF_ERROR(peers.Agree(trainer.status(), "while timing layers"));

  const auto settled_times = [&] {  // a GPU's clock takes a while to settle under a new load
    const Seconds duration(spec.device == DeviceKind::kCuda ? 0.4 : 0.02);
    TimeSample(**trainer, sample, layout, self, duration);
    return TimeSample(**trainer, sample, layout, self, duration);
  };
  MachineCosts costs = settled_times();
  if (const int working = spec.tp_size; sharers > working) {
    peers.Gather("", "while timing layers");
    // With one tensor-parallel group working, the GPU idles for (sharers - working) / sharers of the time.
    const double speedup = peers.rank() < working ? BlockTime(costs) / BlockTime(settled_times()) - 1 : 0;
    if (peers.rank() == 0) costs.idle_speedup = std::max(0.0, speedup) * sharers / (sharers - working);
  }
  costs.layers.back().Scale(static_cast<double>(spec.model.vocabulary) / sample.model.vocabulary);
  return costs;
}

}  // namespace

absl::StatusOr<MachineCosts> MeasureCosts(const RunSpec& spec, const std::vector<TimingSample>& samples,
                                          int sharers, const KernelChoices& kernels,
                                          Communicators& communicators, Peers& peers, Device& device) {
  MachineCosts mine;
  mine.layers.resize(spec.model.specs.size());
  const auto count = static_cast<double>(samples.size());
  double all_parameters = 0;  // a sample may have none that train
  for (const TimingSample& sample : samples) {
    peers.watchdog().Report("while timing layers");
    EP_ASSIGN_OR_RETURN(const MachineCosts part, MeasureSample(spec, sample, sharers, kernels,
                                                               communicators.transport(), peers, device));
    for (size_t layer = 0; layer < part.layers.size(); ++layer)
      mine.layers[sample.spec.model.spec_of_layer[layer]] = part.layers[layer];
    const auto parameters = static_cast<double>(CountTrainedParameters(sample.spec.model));
    mine.update_per_parameter += part.update_per_parameter * parameters;
    all_parameters += parameters;
    mine.idle_speedup += part.idle_speedup / count;
  }
  mine.update_per_parameter /= all_parameters;
  mine.latency = 1e3 * communicators.links().slowest_arrival().count();
  if (spec.dp_size > 1)
    mine.dp_ms_per_byte = 1e3 * communicators.TimeAllGather(GroupKind::kDataParallel).count();

  // The mean over ranks, and the slowest link.
  MachineCosts costs;
  costs.layers.assign(mine.layers.size(), {0, 0, 0});
  const std::string when = "after timing layers";
  for (const std::string& bytes : peers.Gather(PackValues<StageCost>(mine.layers), when)) {
    for (size_t layer = 0; const StageCost& theirs : UnpackValues<StageCost>(bytes))
      costs.layers[layer++] += theirs;
  }
  struct Rates {
    double idle_speedup, latency, dp_ms_per_byte, update_per_parameter;
  };
  const Rates rates{mine.idle_speedup, mine.latency, mine.dp_ms_per_byte, mine.update_per_parameter};
  for (const std::string& bytes : peers.Gather(PackValues<Rates>({&rates, 1}), when)) {
    const Rates theirs = UnpackValues<Rates>(bytes)[0];
    costs.idle_speedup += theirs.idle_speedup;
    costs.latency = std::max(costs.latency, theirs.latency);
    costs.dp_ms_per_byte = std::max(costs.dp_ms_per_byte, theirs.dp_ms_per_byte);
    costs.update_per_parameter += theirs.update_per_parameter / peers.size();
  }
  for (size_t index = 0; StageCost& cost : costs.layers) {
    cost.Scale(1.0 / peers.size());
    cost.LimitGrowth();
    // A difference of two timings is noisy. Only experts' W is mostly the adding that a merge saves.
    const double most = TraitsOf(spec.model, spec.model.specs[index++]).router ? 0.9 : 0.5;
    cost.merge_saving = spec.deterministic ? 0 : std::clamp(cost.merge_saving, 0.0, most * cost.weight_grad);
  }
  return costs;
}

}  // namespace eagerpipe
