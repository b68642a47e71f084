#include "runtime/measure_costs.h"

#include <algorithm>
#include <chrono>

#include "comm/links.h"
#include "comm/local_group.h"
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

// A one-block model on one rank: variant 0 runs its W jobs singly, and variant 1 in pairs.
RunSpec SampleRun(RunSpec spec) {
  spec.model.blocks = spec.ranks = 1;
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
    trainer.FinishStep();
    const std::vector<Span>& spans = trainer.activity().compute;
    const std::vector<Job>& jobs = layout.schedules[variant].jobs[0];
    for (size_t i = 0; i < spans.size(); ++i) {
      const double time = spans[i].end - spans[i].start;
      if (i >= jobs.size()) {
        sums.update_per_parameter += time / 2;
        continue;
      }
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
MachineCosts TimeSample(Trainer& trainer, const RunSpec& sample, const Layout& layout, Seconds duration) {
  MachineCosts means;
  means.layers.fill({0, 0, 0});
  int rounds = 0;
  for (const auto end = std::chrono::steady_clock::now() + duration;
       rounds == 0 || std::chrono::steady_clock::now() < end; ++rounds) {
    TimeSampleSteps(trainer, layout, means);
  }
  means.update_per_parameter /= static_cast<double>(rounds * CountParameters(sample.model));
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

absl::StatusOr<MachineCosts> MeasureLayers(const RunSpec& spec, int sharers, Peers& peers, Device& device) {
  const RunSpec sample = SampleRun(spec);
  const auto alone = CreateLocalGroups(1);
  Peers self(*alone[0], Seconds(3600));
  self.SetSpinning(spec.device == DeviceKind::kCuda);
  EP_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(sample, ClosestModel(device.info()), {}));
  const absl::StatusOr<std::unique_ptr<Trainer>> trainer = Trainer::Create(sample, layout, {}, self, device);
  EP_RETURN_IF_ERROR(peers.Agree(trainer.status(), "while timing layers"));

  const auto settled_times = [&] {  // a GPU's clock takes a while to settle under a new load
    const Seconds duration(spec.device == DeviceKind::kCuda ? 0.4 : 0.02);
    TimeSample(**trainer, sample, layout, duration);
    return TimeSample(**trainer, sample, layout, duration);
  };
  MachineCosts costs = settled_times();
  if (sharers > 1) {
    peers.Gather("", "while timing layers");
    // With one rank working, the others idle for (sharers - 1) / sharers of the time.
    if (peers.rank() == 0)
      costs.idle_speedup =
          std::max(0.0, BlockTime(costs) / BlockTime(settled_times()) - 1) * sharers / (sharers - 1);
  }
  costs.layers.back().Scale(static_cast<double>(spec.model.vocabulary) / sample.model.vocabulary);
  return costs;
}

}  // namespace

absl::StatusOr<MachineCosts> MeasureCosts(const RunSpec& spec, int sharers, const Transport& transport,
                                          Peers& peers, Device& device) {
  peers.watchdog().Report("while timing layers");
  EP_ASSIGN_OR_RETURN(MachineCosts mine, MeasureLayers(spec, sharers, peers, device));
  std::set<Route> routes;
  for (int rank = 1; rank < peers.size(); ++rank) routes.insert({rank - 1, rank});
  mine.latency =
      1e3 * Links(peers, device, transport, routes, spec.message_bytes()).slowest_arrival().count();

  // The mean over ranks, and the slowest link.
  MachineCosts costs;
  costs.layers.fill({0, 0, 0});
  for (const std::string& bytes : peers.Gather(PackValues<MachineCosts>({&mine, 1}), "after timing layers")) {
    const MachineCosts theirs = UnpackValues<MachineCosts>(bytes)[0];
    for (int kind = 0; kind < kLayerKinds; ++kind) costs.layers[kind] += theirs.layers[kind];
    costs.idle_speedup += theirs.idle_speedup;
    costs.latency = std::max(costs.latency, theirs.latency);
    costs.update_per_parameter += theirs.update_per_parameter / peers.size();
  }
  for (StageCost& cost : costs.layers) {
    cost.Scale(1.0 / peers.size());
    cost.merge_saving = spec.deterministic ? 0 : std::clamp(cost.merge_saving, 0.0, cost.weight_grad / 2);
  }
  return costs;
}

}  // namespace eagerpipe
