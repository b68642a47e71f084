#include "tests/support/training.h"

#include <cmath>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "comm/local_group.h"
#include "kernels/device/cpu_device.h"
#include "kernels/device/gpu.h"
#include "runtime/checkpoint/regions.h"
#include "runtime/data/dataset.h"
#include "scheduler/registry.h"
#include "tests/support/random_schedule.h"

namespace eagerpipe {
namespace {

// Whole parameters in table order, of which each rank fills in its regions.
using Wholes = std::vector<std::vector<float>>;
struct SharedRecord {
  Wholes initial_weights, first_gradients, final_weights;
};

void DownloadAll(Trainer& trainer, Tensor OwnPart::* which, Wholes& wholes) {
  for (const Parameter& parameter : trainer.parameters().held()) {
    if (trainer.parameters().IsDuplicate(parameter) || !parameter.spec->trains ||
        (parameter.own.*which).empty() || (parameter.own.*which).dtype != DType::kF32)
      continue;
    for (const LocalRegion& local : parameter.own_regions) {
      CopyOverlap(wholes[parameter.index], WholeOf(*parameter.spec),
                  trainer.host_copier().Download(local.In(parameter.own.*which)), local.region);
    }
  }
}

NamedTensors ByHfName(const std::vector<ParameterSpec>& table, const Wholes& wholes) {
  NamedTensors tensors;
  for (size_t index = 0; index < table.size(); ++index) {
    if (table[index].alias_of || !table[index].trains) continue;
    auto next = wholes[index].begin();
    for (const HfPart& part : table[index].parts) {
      const int64_t cols = WholeOf(table[index]).cols;
      std::vector<float>& values = tensors[part.name];
      values.resize(part.rows * cols);
      for (int64_t i = 0; i < std::ssize(values); ++i)
        values[part.transposed ? i % cols * part.rows + i / cols : i] = *next++;
    }
  }
  return tensors;
}

TrainingRecord RunOneRank(const Training& training, const Layout& layout, Peers& peers,
                          SharedRecord& shared) {
  const RunSpec& spec = training.spec;
  const std::unique_ptr<Device> device = training.open_device ? training.open_device(peers.rank())
                                         : spec.device == DeviceKind::kCuda
                                             ? OpenGpu(peers.rank() % CountGpus().value()).value()
                                             : std::make_unique<CpuDevice>(1);
  const Dataset random_tokens = Dataset::Open({.seq = spec.seq, .vocabulary = spec.model.vocabulary}).value();
  Communicators communicators(spec, training.transport, peers, *device);
  const std::unique_ptr<Trainer> trainer =
      Trainer::Create(spec, layout, training.options, communicators, peers, *device).value();
  TrainingRecord record{.activities = {{}}};
  DownloadAll(*trainer, &OwnPart::master, shared.initial_weights);
  const int64_t first_sample = spec.FirstSampleOf(peers.rank());
  for (int step = 0; step < training.steps; ++step) {
    random_tokens.Fill(step * spec.samples_per_step() + first_sample, trainer->batch()).IgnoreError();
    if (training.fill) training.fill(step, first_sample, trainer->batch());
    if (training.before_step) training.before_step(step, *trainer);
    if (!spec.trains) {
      const Evaluation evaluation = trainer->Evaluate("");
      record.losses.push_back(evaluation.loss_sum / static_cast<double>(evaluation.targets));
      continue;
    }
    const StepResult result = trainer->Step(step + 1, training.learning_rate, step % spec.schedule_count());
    record.activities[0].push_back(trainer->FinishStep());
    record.losses.push_back(result.loss);
    record.norms.push_back(result.grad_norm);
    record.aux_losses.push_back(result.aux_loss);
    record.expert_loads.emplace_back();
    for (const LayerLoad& load : result.expert_loads) record.expert_loads.back().push_back(load.counts);
    record.skipped.push_back(result.skipped);
    if (step == 0) DownloadAll(*trainer, &OwnPart::grad, shared.first_gradients);
  }
  DownloadAll(*trainer, &OwnPart::master, shared.final_weights);
  peers.Gather("", "after the last step");  // freeing GPU memory waits for every thread's work
  return record;
}

}  // namespace

void OnRanks(int ranks, const std::function<void(Peers&)>& body) {
  const std::vector<std::unique_ptr<Group>> groups = CreateLocalGroups(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Peers peers(*groups[rank], Seconds(120));
      body(peers);
    });
  }
}

Training::Training(DeviceKind device)
    : spec{.model = SmallModel(), .seq = 11, .micro_batches = 6, .device = device, .deterministic = true},
      options{.poison_free_slots = true} {}

TrainingRecord Training::Run() const {
  const Layout layout = MakeLayout(spec, ClosestModel(DeviceInfo()), {}).value();
  Wholes unfilled;
  for (const ParameterSpec& parameter : layout.table) unfilled.emplace_back(WholeOf(parameter).size(), NAN);
  SharedRecord shared{unfilled, unfilled, unfilled};
  std::vector<TrainingRecord> records(spec.grid().size());
  OnRanks(spec.grid().size(),
          [&](Peers& peers) { records[peers.rank()] = RunOneRank(*this, layout, peers, shared); });
  TrainingRecord& all = records[0];
  all.initial_weights = ByHfName(layout.table, shared.initial_weights);
  all.first_gradients = ByHfName(layout.table, shared.first_gradients);
  for (const ParameterSpec& parameter : layout.table) {
    if (parameter.is_router_bias) all.first_gradients.erase(parameter.parts[0].name);
  }
  all.final_weights = ByHfName(layout.table, shared.final_weights);
  for (size_t rank = 1; rank < records.size(); ++rank) all.activities.push_back(records[rank].activities[0]);
  return all;
}

std::string FirstDifference(const TrainingRecord& actual, const TrainingRecord& expected) {
  for (const auto& [what, tensors] : {std::pair("initial ", &TrainingRecord::initial_weights),
                                      {"gradient of ", &TrainingRecord::first_gradients},
                                      {"final ", &TrainingRecord::final_weights}}) {
    for (const auto& [name, values] : expected.*tensors) {
      if (!(actual.*tensors).contains(name) || (actual.*tensors).at(name) != values) return what + name;
    }
  }
  if (actual.losses != expected.losses) return "losses";
  if (actual.aux_losses != expected.aux_losses || actual.expert_loads != expected.expert_loads)
    return "balance";
  return actual.norms != expected.norms ? "norms" : "";
}

std::string RegisterRandomSchedule(int stages_per_rank, uint64_t seed) {
  const std::string name = absl::StrCat("random-", stages_per_rank, "-", seed);
  RegisterSchedule(name, [=](const ScheduleSize& size) {
    return RandomSchedule(size.ranks, size.ranks * stages_per_rank, size.micro_batches, seed, size.slices);
  }).IgnoreError();  // it may be there already
  return name;
}

}  // namespace eagerpipe
