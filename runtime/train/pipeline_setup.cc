#include "runtime/train/pipeline_setup.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/planner/measure_costs.h"
#include "runtime/planner/memory_advice.h"
#include "runtime/planner/prediction.h"
#include "runtime/planner/slice_search.h"

namespace eagerpipe {
namespace {

// Below this length the plain kernel is a small part of a step.
constexpr int kLongestForPlainAttention = 1023;

absl::Status CheckAttentionIsFast(bool may_be_slow, const RunSpec& spec, const PathChoice& choice) {
  if (!choice.is_plain || choice.passed_over.empty() || spec.seq <= kLongestForPlainAttention || may_be_slow)
    return absl::OkStatus();
  return Invalid(
      "attention%s would take the plain kernel, which is at least 40 times slower; --allow-slow-attention "
      "goes on with it.\n  %s",
      spec.slices > 1 ? " over sequence slices" : "", absl::StrJoin(choice.passed_over, "\n  "));
}

void AppendOnce(const std::string& text, std::vector<std::string>& texts) {
  if (std::ranges::count(texts, text) == 0) texts.push_back(text);
}

// Collective. Gives each rank's paths, and warns of those that any passed over.
template <typename Choice>
std::vector<std::string> GatherPaths(const std::vector<Choice>& choices, Peers& peers,
                                     const std::string& when, std::vector<std::string>& warnings) {
  if (choices.empty()) return {};
  std::vector<std::string> names, passed_over;
  for (const Choice& one : choices) {
    AppendOnce(one.choice.name, names);
    for (const std::string& reason : one.choice.passed_over) AppendOnce(reason, passed_over);
  }
  for (const std::string& reasons : peers.Gather(absl::StrJoin(passed_over, "; "), when)) {
    if (!reasons.empty()) warnings.push_back(reasons);
  }
  return peers.Gather(absl::StrJoin(names, " and "), when);
}

// Collective. Layers with a sliding window and layers without may take different paths.
absl::Status ChooseKernels(bool attention_may_be_slow, RunSpec& spec, Device& gpu, Peers& peers,
                           PipelineSetup& setup) {
  const std::string when = "while testing its kernels";
  int64_t workspace_bytes = 0;
  absl::Status is_fast;
  for (const AttentionProblem& problem : spec.AttentionProblems()) {
    peers.watchdog().Report(when);
    const AttentionChoice& attention = setup.kernels.attention.emplace_back(ChooseAttention(gpu, problem));
    is_fast.Update(CheckAttentionIsFast(attention_may_be_slow, spec, attention.choice));
    workspace_bytes = std::max(workspace_bytes, attention.workspace_bytes);
  }
  EP_RETURN_IF_ERROR(peers.Agree(is_fast, when));
  for (const ExpertsProblem& problem : spec.ExpertsProblems()) {
    peers.watchdog().Report(when);
    setup.kernels.experts.push_back(ChooseGroupedMatmuls(gpu, problem));
  }
  setup.attention_names = GatherPaths(setup.kernels.attention, peers, when, setup.warnings);
  setup.experts_names = GatherPaths(setup.kernels.experts, peers, when, setup.warnings);
  for (const std::string& bytes : peers.Gather(absl::StrCat(workspace_bytes), when))
    spec.least_workspace_bytes = std::max<int64_t>(spec.least_workspace_bytes, std::stoll(bytes));
  return absl::OkStatus();
}

TargetMachine MachineOf(const Cluster& cluster) {
  const Placement& first = cluster.ranks[0];
  return {ClosestModel(first.device),
          static_cast<int>(std::ranges::count(cluster.ranks, first.host, &Placement::host))};
}

MachineCosts PredictCostsOn(const TargetMachine& machine, const RunSpec& spec, int sharers) {
  LinkSpeeds speeds = SpeedsOf(spec.grid(), machine.device, machine.gpus_per_host, LinkSpeeds().pipeline);
  speeds.pipeline = LinkSpeeds().pipeline;  // underestimating this link barely changes the layout
  return PredictCosts(spec, machine.device, speeds, sharers);
}

// A default schedule and the slices are chosen at `plan`'s costs, so that both take the same. Then `costs`,
// or else this cluster's predicted ones, lay the run out.
absl::StatusOr<Layout> LayOut(RunSpec& spec, const TargetMachine& machine, int sharers,
                              const std::optional<MachineCosts>& costs,
                              const std::vector<MemoryBudget>& budgets) {
  const bool chooses_slices = ChoosesSlices(spec) && MostUsefulSlices(spec) > 1;
  if (spec.schedule.is_default || chooses_slices) {
    const auto planned = [&](const RunSpec& run) {
      return PredictCosts(run, machine.device, SpeedsOn(machine, run));
    };
    absl::StatusOr<Layout> layout = ChooseSlicesAndLayOut(spec, planned, budgets);
    spec.slices_are_open = false;                       // the kernels and the links are made for them
    if (!layout.ok() || chooses_slices) return layout;  // `auto` searches again once it has measured
  }
  return MakeLayout(spec, costs ? *costs : PredictCostsOn(machine, spec, sharers), budgets);
}

}  // namespace

absl::StatusOr<Transport> ChooseTransport(const PipelineOptions& options, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers) {
  if (options.link == "mpi") return StagedTransport(Seconds(options.link_delay_ms / 1e3));
  EP_ASSIGN_OR_RETURN(
      const Transport nccl,
      NcclTransport(peers.rank(), {.shares_gpu = std::ssize(BudgetsOf(cluster.ranks)) < peers.size(),
                                   .buffered_bytes = spec.link_buffers_messages ? spec.message_bytes() : 0}));
  if (options.link == "nccl") return nccl;

  EP_ASSIGN_OR_RETURN(const MemorySharing sharing, GpuMemorySharing());
  const Transport copy = SharedRingTransport(sharing);
  const std::vector<Placement>& ranks = cluster.ranks;
  return Transport{
      .connect =
          [=](const LinkEnd& end) {
            return (ranks[end.peer].host == ranks[end.peers.rank()].host ? copy : nccl).connect(end);
          },
      .connect_collectives = nccl.connect_collectives};
}

std::vector<MemoryBudget> BudgetsOfRun(const PipelineOptions& options, const RunSpec& spec,
                                       const Cluster& cluster) {
  return WithMemoryLimit(options.memory_limit_bytes, spec.pp_size, BudgetsForLayout(cluster.ranks, spec));
}

absl::StatusOr<PipelineSetup> SetUpPipeline(const PipelineOptions& options, RunSpec& spec, Cluster& cluster,
                                            Peers& peers) {
  const bool on_gpus = spec.device == DeviceKind::kCuda;
  const int sharers = on_gpus ? static_cast<int>(BudgetsOf(cluster.ranks)[0].ranks.size()) : 1;
  const auto budgets = [&] { return BudgetsOfRun(options, spec, cluster); };
  const TargetMachine machine = MachineOf(cluster);
  PipelineSetup setup;
  Layout& layout = setup.layout;
  const auto lay_out = [&](const std::optional<MachineCosts>& costs) {
    absl::StatusOr<Layout> made = LayOut(spec, machine, sharers, costs, budgets());
    EP_RETURN_IF_ERROR(peers.Agree(made.ok() ? CheckFits(spec, *made, budgets()) : made.status()));
    layout = *std::move(made);
    return absl::OkStatus();
  };

  // A run that cannot fit is refused before anything is allocated or connected.
  const int asked_slices = spec.slices;
  EP_RETURN_IF_ERROR(lay_out(std::nullopt));
  if (on_gpus) {
    const bool chose_slices = spec.slices != asked_slices;
    absl::Status kernels =
        ChooseKernels(options.allow_slow_attention && !chose_slices, spec, *cluster.device, peers, setup);
    if (!kernels.ok() && chose_slices) {
      const RunSpec sliced = spec;
      spec.slices = asked_slices;
      spec.schedule.reason.clear();
      if (lay_out(std::nullopt).ok()) {
        setup.warnings.emplace_back(
            "cuDNN has no attention for sequence slices here, so auto takes whole samples");
      } else {
        spec = sliced;  // whole samples do not fit
      }
      setup.kernels = {};
      kernels = ChooseKernels(options.allow_slow_attention, spec, *cluster.device, peers, setup);
    }
    EP_RETURN_IF_ERROR(kernels);
    CountMemory(spec, layout);
  }
  EP_ASSIGN_OR_RETURN(Transport transport, ChooseTransport(options, spec, cluster, peers));
  setup.communicators = std::make_unique<Communicators>(spec, std::move(transport), peers, *cluster.device);
  Communicators& communicators = *setup.communicators;
  EP_RETURN_IF_ERROR(communicators.Connect(spec, layout).status());
  std::optional<MachineCosts> measured;
  if (spec.measures_costs) {
    RereadFreeMemory(cluster, peers);
    const int64_t room = std::ranges::min(EqualShares(spec.pp_size, budgets()));
    if (const std::vector<TimingSample> samples = TimingSamples(spec, machine.device, room);
        samples.empty()) {
      setup.warnings.push_back(absl::StrFormat(
          "a layer cannot be timed within a rank's %s, so the plan and costs.json rest on predicted times",
          FormatBytes(room)));
    } else {
      EP_ASSIGN_OR_RETURN(measured, MeasureCosts(spec, samples, sharers, setup.kernels, communicators, peers,
                                                 *cluster.device));
    }
  }
  // `auto` may answer with a layout that needs further links, which again take memory.
  for (bool connected_more = true; connected_more; measured.reset()) {
    RereadFreeMemory(cluster, peers);
    if (!measured && MostExceededBudget(layout, budgets()) == nullptr) break;
    EP_RETURN_IF_ERROR(lay_out(measured.value_or(layout.machine)));
    EP_ASSIGN_OR_RETURN(connected_more, communicators.Connect(spec, layout));
  }

  for (const std::optional<std::string>& warning :
       {TensorGroupAcrossHosts(cluster.ranks, spec.grid()), TooFewCpus(cluster.ranks),
        on_gpus ? TooFewQueues(cluster.ranks, StreamsOverNccl(spec, layout)) : std::nullopt}) {
    if (warning) setup.warnings.push_back(*warning);
  }
  return setup;
}

}  // namespace eagerpipe
