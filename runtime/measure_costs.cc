#include "runtime/measure_costs.h"

#include <algorithm>
#include <chrono>

#include "kernels/device/status.h"
#include "runtime/trainer.h"

namespace eagerpipe {
namespace {

constexpr int kLayerKinds = 4;
constexpr int kSampleVocabulary =
    1 << 15;  // the head's time is scaled up from this, to bound the sample's memory

// One stage for each kind of layer, on one rank. The W jobs of `group` micro-batches stand together.
Schedule SampleSchedule(int micro_batches, int group) {
  Schedule schedule{.micro_batches = micro_batches,
                    .stage_rank = std::vector(kLayerKinds, 0),
                    .jobs = {{}},
                    .weight_group = group};
  std::vector<Job>& jobs = schedule.jobs[0];
  for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
    for (int stage = 0; stage < kLayerKinds; ++stage) jobs.push_back({stage, JobKind::kForward, micro_batch});
    for (int stage = kLayerKinds - 1; stage >= 0; --stage)
      jobs.push_back({stage, JobKind::kInputGrad, micro_batch});
    for (int stage = 0; stage < kLayerKinds && (micro_batch + 1) % group == 0; ++stage) {
      for (int earlier = micro_batch + 1 - group; earlier <= micro_batch; ++earlier)
        jobs.push_back({stage, JobKind::kWeightGrad, earlier});
    }
  }
  return schedule;
}

// A one-block model on one tensor group: variant 0 runs its W jobs singly, and variant 1 in pairs.
RunSpec SampleRun(RunSpec spec) {
  spec.model.blocks = spec.ranks = spec.replicas = 1;
  spec.model.vocabulary = std::min(spec.model.vocabulary, kSampleVocabulary);
  spec.model.padding_token.reset();
  spec.micro_batches = spec.device == DeviceKind::kCuda ? 8 : 2;
  spec.recompute = spec.evaluates = false;
  spec.stages_per_rank.reset();
  spec.layer_split = {0, 0.5, 0.5, 0};
  spec.variants = {{.given = SampleSchedule(spec.micro_batches, 1)},
                   {.given = SampleSchedule(spec.micro_batches, 2)}};
  return spec;
}

// Adds one step of each variant to `sums`. The first micro-batches overwrite gradients, and are counted like
// the rest.
void TimeSampleSteps(Trainer& trainer, const Layout& layout, MachineCosts& sums) {
  for (const int variant : {0, 1}) {
    trainer.Step(1, 0, variant);
    const Activity& activity = trainer.FinishStep();
    for (const Span& span : {activity.norm, activity.update})
      sums.update_per_parameter += (span.end - span.start) / 2;
    const std::vector<Job>& jobs = layout.schedules[variant].jobs[0];
    for (size_t i = 0; i < jobs.size(); ++i) {
      const double time = activity.jobs[i].end - activity.jobs[i].start;
      StageCost& cost = sums.layers[jobs[i].stage];
      if (jobs[i].kind == JobKind::kWeightGrad) {
        cost += {0, 0, variant == 0 ? time : 0, variant == 0 ? 2 * time : -2 * time};
      } else {
        (jobs[i].IsForward() ? cost.forward : cost.input_grad) += time / 2;
      }
    }
  }
}

// Mean times over at least one step of each variant, and at least `duration`.
MachineCosts TimeSample(Trainer& trainer, const RunSpec& sample, const Layout& layout, Peers& peers,
                        Seconds duration) {
  MachineCosts means;
  means.layers.fill({0, 0, 0});
  int rounds = 0;
  const auto end = std::chrono::steady_clock::now() + duration;
  for (double out_of_time = 0; out_of_time == 0; ++rounds) {
    TimeSampleSteps(trainer, layout, means);
    out_of_time = std::chrono::steady_clock::now() < end ? 0 : 1;
    peers.Sum({&out_of_time, 1}, "while timing layers");
  }
  means.update_per_parameter /=
      static_cast<double>(rounds * CountParameters(sample.model)) / sample.tensor_ranks;
  for (StageCost& cost : means.layers) cost.Scale(1.0 / rounds / sample.micro_batches);
  // The head's forward job is empty, so it took what a job costs whatever its layers.
  const double per_job = means.layers.back().forward;
  for (StageCost& cost : means.layers) {
    for (double* time : {&cost.forward, &cost.input_grad, &cost.weight_grad})
      *time = std::max(0.0, *time - per_job);
  }
  return means;
}

double BlockTime(const MachineCosts& costs) { return costs.layers[1].total() + costs.layers[2].total(); }

absl::StatusOr<MachineCosts> MeasureLayers(const RunSpec& spec, int sharers,
                                           const std::optional<AttentionChoice>& attention,
                                           const Transport& transport, Peers& peers, Device& device) {
  const RunSpec sample = SampleRun(spec);
  const auto alone = CreateSubgroup(peers.group(), spec.grid().TensorGroupOf(peers.rank()));
  Peers self(*alone, Seconds(3600));
  self.SetSpinning(spec.device == DeviceKind::kCuda);
  EP_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(sample, ClosestModel(device.info()), {}));
  Communicators communicators(sample, transport, self, device);
  const absl::StatusOr<std::unique_ptr<Trainer>> trainer =
      Trainer::Create(sample, layout, {.attention = attention}, communicators, self, device);
  EP_RETURN_IF_ERROR(peers.Agree(trainer.status(), "while timing layers"));

  const auto settled_times = [&] {  // a GPU's clock takes a while to settle under a new load
    const Seconds duration(spec.device == DeviceKind::kCuda ? 0.4 : 0.02);
    TimeSample(**trainer, sample, layout, self, duration);
    return TimeSample(**trainer, sample, layout, self, duration);
  };
  MachineCosts costs = settled_times();
  if (const int working = spec.tensor_ranks; sharers > working) {
    peers.Gather("", "while timing layers");
    // With one tensor group working, the GPU idles for (sharers - working) / sharers of the time.
    const double speedup = peers.rank() < working ? BlockTime(costs) / BlockTime(settled_times()) - 1 : 0;
    if (peers.rank() == 0) costs.idle_speedup = std::max(0.0, speedup) * sharers / (sharers - working);
  }
  costs.layers.back().Scale(static_cast<double>(spec.model.vocabulary) / sample.model.vocabulary);
  return costs;
}

}  // namespace

absl::StatusOr<MachineCosts> MeasureCosts(const RunSpec& spec, int sharers,
                                          const std::optional<AttentionChoice>& attention,
                                          Communicators& communicators, Peers& peers, Device& device) {
  peers.watchdog().Report("while timing layers");
  EP_ASSIGN_OR_RETURN(MachineCosts mine,
                      MeasureLayers(spec, sharers, attention, communicators.transport(), peers, device));
  mine.latency = 1e3 * communicators.links().slowest_arrival().count();
  if (spec.replicas > 1)
    mine.replicas_per_byte = 1e3 * communicators.TimeAllGather(GroupKind::kReplicas).count();

  // The mean over ranks, and the slowest link.
  MachineCosts costs;
  costs.layers.fill({0, 0, 0});
  for (const std::string& bytes : peers.Gather(PackValues<MachineCosts>({&mine, 1}), "after timing layers")) {
    const MachineCosts theirs = UnpackValues<MachineCosts>(bytes)[0];
    for (int kind = 0; kind < kLayerKinds; ++kind) costs.layers[kind] += theirs.layers[kind];
    costs.idle_speedup += theirs.idle_speedup;
    costs.latency = std::max(costs.latency, theirs.latency);
    costs.replicas_per_byte = std::max(costs.replicas_per_byte, theirs.replicas_per_byte);
    costs.update_per_parameter += theirs.update_per_parameter / peers.size();
  }
  for (StageCost& cost : costs.layers) {
    cost.Scale(1.0 / peers.size());
    cost.merge_saving = spec.deterministic ? 0 : std::clamp(cost.merge_saving, 0.0, cost.weight_grad / 2);
  }
  return costs;
}

}  // namespace eagerpipe
