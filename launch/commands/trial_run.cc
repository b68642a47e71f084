#include "launch/commands/trial_run.h"

#include <cmath>

#include "comm/local_group.h"
#include "launch/console/describe.h"
#include "launch/flags/run_options.h"
#include "runtime/base/status.h"
#include "runtime/data/dataset.h"
#include "runtime/engine/trainer.h"

namespace eagerpipe {
namespace {

// Their length depends on the sample's place in the step, as the tokens do, and not on the grid.
void PackDocuments(Batch& batch, int64_t first_sample) {
  for (int64_t sample = 0; sample < batch.samples(); ++sample) {
    const int64_t length = 3 + (first_sample + sample) * 37 % 90;
    for (int64_t i = 0; int32_t& position : batch.Positions(sample))
      position = static_cast<int32_t>(i++ % length);
  }
}

}  // namespace

absl::StatusOr<Outcome> TrainBriefly(const Settings& settings, RunSpec spec, int steps, Cluster& cluster,
                                     Peers& peers) {
  peers.StopTraining();
  spec.measures_costs = false;
  EP_ASSIGN_OR_RETURN(const PipelineSetup setup,
                      SetUpPipeline(PipelineOptionsOf(settings, spec.device), spec, cluster, peers));
  for (const GroupKind kind : {GroupKind::kTensorParallel, GroupKind::kDataParallel}) {
    if (setup.communicators->group(kind) != nullptr) setup.communicators->TimeAllGather(kind);
  }
  EP_ASSIGN_OR_RETURN(const Dataset tokens,
                      Dataset::Open({.seq = spec.seq, .vocabulary = spec.model.vocabulary}));
  EP_ASSIGN_OR_RETURN(const auto trainer, Trainer::Create(spec, setup.layout, {.kernels = setup.kernels},
                                                          *setup.communicators, peers, *cluster.device));
  Outcome outcome{.warnings = setup.warnings,
                  .attention = setup.attention_names.empty() ? "" : DescribeByRank(setup.attention_names)};
  const int64_t first_sample = spec.FirstSampleOf(peers.rank());
  for (int step = 0; step < steps; ++step) {
    EP_RETURN_IF_ERROR(tokens.Fill(step * spec.samples_per_step() + first_sample, trainer->batch()));
    if (spec.separate_documents) PackDocuments(trainer->batch(), first_sample);
    const StepResult result = trainer->Step(step + 1, 1e-3, step % spec.schedule_count());
    trainer->FinishStep();
    outcome.curve.insert(outcome.curve.end(), {result.loss, result.grad_norm});
  }
  for (const StateTensor& part : trainer->State()) {
    if (part.kind == StateTensor::Kind::kMaster)
      outcome.weights[part.name] = trainer->host_copier().Download(part.tensor);
  }
  peers.Gather("", "after the last step");  // freeing GPU memory waits for transfers
  return outcome;
}

absl::StatusOr<Outcome> TrainAlone(const Settings& settings, const RunSpec& spec, int steps, Cluster& cluster,
                                   int rank) {
  const auto groups = CreateLocalGroups(1);
  Peers peers(*groups[0], Seconds(settings.timeout_s));
  Cluster alone{cluster.device, {cluster.ranks[rank]}};
  Settings without_links = settings;
  without_links.link = "mpi";
  return TrainBriefly(without_links, spec, steps, alone, peers);
}

absl::Status CompareOutcomes(const Outcome& together, const Outcome& alone, bool exactly) {
  for (size_t i = 0; i < alone.curve.size(); ++i) {
    if (std::abs(together.curve[i] - alone.curve[i]) <= (exactly ? 0 : 0.02 * alone.curve[i])) continue;
    return Invalid("step %d's %s is %.9g, but %.9g alone", i / 2 + 1, i % 2 == 0 ? "loss" : "gradient norm",
                   together.curve[i], alone.curve[i]);
  }
  for (const auto& [name, values] : together.weights) {
    if (exactly && values != alone.weights.at(name)) return Invalid("%s differs", name);
  }
  return absl::OkStatus();
}

}  // namespace eagerpipe
