#include "runtime/planner/timing_samples.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

struct Sampling {
  bool all_at_once;  // or a sample for each spec between the embedding and the head
  int vocabulary;    // the head's time is scaled up from this
  bool merges_weight_grads;
};

// Each takes less memory than the one before, and is slower or tells less.
constexpr std::array kSamplings = {Sampling{true, 1 << 15, true}, Sampling{false, 1 << 15, true},
                                   Sampling{false, 1 << 12, true}, Sampling{false, 1 << 12, false},
                                   Sampling{false, 1 << 9, false}};

// All stages on one rank. The W jobs of `group` micro-batches stand together.
Schedule SampleSchedule(int stages, const RunSpec& spec, int group) {
  const int slices = spec.slices;
  Schedule schedule{.micro_batches = spec.micro_batches,
                    .stage_rank = std::vector(stages, 0),
                    .jobs = {{}},
                    .weight_group = group,
                    .slices = slices};
  const auto add = [&](int stage, JobKind kind, int turn) {
    schedule.jobs[0].push_back(Job::AtTurn(stage, kind, turn, slices));
  };
  for (int turn = 0; turn < schedule.units(); ++turn) {
    for (int slice = 0; slice < slices && turn % slices == 0; ++slice) {
      for (int stage = 0; stage < stages; ++stage) add(stage, JobKind::kForward, turn + slice);
    }
    for (int stage = stages - 1; stage >= 0; --stage) add(stage, JobKind::kInputGrad, turn);
    for (int stage = 0; stage < stages && (turn + 1) % group == 0; ++stage) {
      for (int earlier = turn + 1 - group; earlier <= turn; ++earlier)
        add(stage, JobKind::kWeightGrad, earlier);
    }
  }
  return schedule;
}

absl::StatusOr<TimingSample> SampleOf(RunSpec spec, const MachineCosts& machine, const Sampling& sampling,
                                      const std::vector<int>& specs) {
  const int layers = static_cast<int>(specs.size());
  spec.model.spec_of_layer = specs;
  spec.model.vocabulary = std::min(spec.model.vocabulary, sampling.vocabulary);
  spec.model.padding_token.reset();
  spec.pp_size = spec.dp_size = 1;
  spec.micro_batches = std::max(1, (spec.device == DeviceKind::kCuda ? 8 : 2) / spec.slices);
  spec.recompute = spec.evaluates = false;
  spec.trains = true;
  std::vector<Schedule> schedules = {SampleSchedule(layers, spec, 1)};
  spec.schedule = {.given = schedules[0]};
  spec.more_schedules.clear();
  if (sampling.merges_weight_grads && spec.slices == 1)
    spec.more_schedules.push_back({.given = schedules.emplace_back(SampleSchedule(layers, spec, 2))});

  Staging staging{std::vector(layers, 0), Cuts(layers + 1), std::vector(layers, Recompute::kNothing)};
  std::iota(staging.cuts.begin(), staging.cuts.end(), 0);
  EP_ASSIGN_OR_RETURN(Layout layout, LayoutOf(spec, machine, staging, std::move(schedules)));
  return TimingSample{std::move(spec), std::move(layout)};
}

// The specs of each sample's layers.
std::vector<std::vector<int>> SpecLists(const ModelConfig& model, bool all_at_once) {
  std::vector<int> all(model.specs.size());
  std::iota(all.begin(), all.end(), 0);
  if (all_at_once) return {all};
  std::vector<std::vector<int>> lists;
  for (int spec = 1; spec < all.back(); ++spec) lists.push_back({0, spec, all.back()});
  return lists;
}

}  // namespace

std::vector<TimingSample> TimingSamples(const RunSpec& spec, const DeviceModel& device, int64_t bytes) {
  const MachineCosts machine = PredictCosts(spec, device, LinkSpeeds());
  for (const Sampling& sampling : kSamplings) {
    const std::vector<std::vector<int>> lists = SpecLists(spec.model, sampling.all_at_once);
    std::vector<TimingSample> samples;
    for (const std::vector<int>& specs : lists) {
      absl::StatusOr<TimingSample> sample = SampleOf(spec, machine, sampling, specs);
      if (sample.ok() && sample->layout.ArenaBytes(0) <= bytes) samples.push_back(*std::move(sample));
    }
    if (samples.size() == lists.size()) return samples;
  }
  return {};
}

}  // namespace eagerpipe
