#include "launch/pipeline_setup.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "launch/resolve.h"
#include "runtime/measure_costs.h"

namespace eagerpipe {
namespace {

// Below this length the plain kernel is a small part of a step.
constexpr int kLongestForPlainAttention = 1023;

absl::Status CheckAttentionIsFast(const Settings& settings, const RunSpec& spec, const PathChoice& choice) {
  if (!choice.is_plain || choice.passed_over.empty() || spec.seq <= kLongestForPlainAttention ||
      settings.allow_slow_attention)
    return absl::OkStatus();
  return Invalid(
      "attention would take the plain kernel, which is at least 40 times slower; --allow-slow-attention goes "
      "on with it.\n  %s",
      absl::StrJoin(choice.passed_over, "\n  "));
}

// Collective.
absl::Status SetUpAttention(const Settings& settings, RunSpec& spec, Device& gpu, Peers& peers,
                            PipelineSetup& setup) {
  const std::string when = "while testing its attention kernels";
  peers.watchdog().Report(when);
  const AttentionChoice& attention = setup.attention.emplace(ChooseAttention(gpu, spec.attention()));
  EP_RETURN_IF_ERROR(peers.Agree(CheckAttentionIsFast(settings, spec, attention.choice), when));
  for (const std::string& reasons : peers.Gather(absl::StrJoin(attention.choice.passed_over, "; "), when)) {
    if (!reasons.empty()) setup.warnings.push_back(reasons);
  }
  setup.attention_names = peers.Gather(attention.choice.name, when);
  for (const std::string& bytes : peers.Gather(absl::StrCat(attention.workspace_bytes), when))
    spec.least_workspace_bytes = std::max<int64_t>(spec.least_workspace_bytes, std::stoll(bytes));
  return absl::OkStatus();
}

MachineCosts PredictCostsOn(const Cluster& cluster, const RunSpec& spec, int sharers) {
  const DeviceModel& device = ClosestModel(cluster.ranks[0].device);
  const auto on_first_host = std::ranges::count(cluster.ranks, cluster.ranks[0].host, &Placement::host);
  LinkSpeeds speeds = SpeedsOf(spec.grid(), device, static_cast<int>(on_first_host), LinkSpeeds().pipeline);
  speeds.pipeline = LinkSpeeds().pipeline;  // too slow a guess costs almost nothing
  return PredictCosts(spec, device, speeds, sharers);
}

}  // namespace

absl::StatusOr<Transport> ChooseTransport(const Settings& settings, const RunSpec& spec,
                                          const Cluster& cluster, Peers& peers) {
  const std::string name = LinkName(settings, spec.device);
  if (name == "mpi") return StagedTransport(Seconds(settings.link_delay_ms / 1e3));
  EP_ASSIGN_OR_RETURN(
      const Transport nccl,
      NcclTransport(peers.rank(), {.shares_gpu = std::ssize(RoomsOf(cluster.ranks)) < peers.size(),
                                   .buffered_bytes = spec.link_buffers_messages ? spec.message_bytes() : 0}));
  if (name == "nccl") return nccl;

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

absl::StatusOr<PipelineSetup> SetUpPipeline(const Settings& settings, RunSpec& spec, Cluster& cluster,
                                            Peers& peers) {
  const bool on_gpus = spec.device == DeviceKind::kCuda;
  const int sharers = on_gpus ? static_cast<int>(RoomsOf(cluster.ranks)[0].ranks.size()) : 1;
  const auto rooms = [&] {
    return WithMemoryLimit(settings, spec.ranks, RoomsForLayout(cluster.ranks, spec));
  };
  PipelineSetup setup;
  Layout& layout = setup.layout;
  const auto lay_out = [&](const MachineCosts& costs) {
    absl::StatusOr<Layout> made = MakeLayout(spec, costs, rooms());
    EP_RETURN_IF_ERROR(peers.Agree(made.ok() ? CheckFits(spec, *made, rooms()) : made.status()));
    layout = *std::move(made);
    return absl::OkStatus();
  };

  // A run that cannot fit is refused before anything is allocated or connected.
  EP_RETURN_IF_ERROR(lay_out(PredictCostsOn(cluster, spec, sharers)));
  if (on_gpus) {
    EP_RETURN_IF_ERROR(SetUpAttention(settings, spec, *cluster.device, peers, setup));
    CountMemory(spec, layout);
  }
  EP_ASSIGN_OR_RETURN(Transport transport, ChooseTransport(settings, spec, cluster, peers));
  setup.communicators = std::make_unique<Communicators>(spec, std::move(transport), peers, *cluster.device);
  Communicators& communicators = *setup.communicators;
  EP_RETURN_IF_ERROR(communicators.Connect(spec, layout).status());
  std::optional<MachineCosts> measured;
  if (spec.measures_costs) {
    EP_ASSIGN_OR_RETURN(measured,
                        MeasureCosts(spec, sharers, setup.attention, communicators, peers, *cluster.device));
  }
  // `auto` may answer with a layout that needs further links, which again take memory.
  for (bool connected_more = true; connected_more; measured.reset()) {
    RereadFreeMemory(cluster, peers);
    if (!measured && MostOverfullRoom(layout, rooms()) == nullptr) break;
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

void PrintWarnings(const std::vector<std::string>& warnings, const Peers& peers) {
  static std::set<std::string> printed;
  for (const std::string& warning : warnings) {
    if (peers.rank() == 0 && printed.insert(warning).second) absl::FPrintF(stderr, "Warning: %s\n", warning);
  }
}

}  // namespace eagerpipe
