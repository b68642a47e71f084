#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "comm/local_group.h"
#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/pipeline_setup.h"
#include "launch/resolve.h"
#include "launch/run.h"
#include "runtime/profile/link_probe.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

constexpr int kCheckSteps = 4;

// What a short run left on one rank.
struct Outcome {
  std::vector<double> curve;  // each step's loss and gradient norm
  std::map<std::string, std::vector<float>> weights;
};

// Steps take the variants in turn.
absl::StatusOr<Outcome> TrainBriefly(const RunSpec& spec, const Transport& transport, Peers& peers,
                                     const Cluster& cluster) {
  EP_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(spec, ClosestModel(cluster.ranks[0].device), {}));
  EP_ASSIGN_OR_RETURN(const Dataset tokens,
                      Dataset::Open({.seq = spec.seq, .vocabulary = spec.model.vocabulary}));
  EP_ASSIGN_OR_RETURN(const auto trainer,
                      Trainer::Create(spec, layout, {.transport = transport}, peers, *cluster.device));
  Outcome outcome;
  for (int step = 0; step < kCheckSteps; ++step) {
    EP_RETURN_IF_ERROR(
        tokens.Fill(step * spec.samples_per_step() + spec.FirstSampleOf(peers.rank()), trainer->batch()));
    const StepResult result = trainer->Step(step + 1, 1e-3, step % static_cast<int>(spec.variants.size()));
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

// Grids, and devices of different kinds, round differently, so their curves can only be close.
absl::Status CompareOutcomes(const Outcome& pipeline, const Outcome& alone, bool exactly) {
  for (size_t i = 0; i < alone.curve.size(); ++i) {
    if (std::abs(pipeline.curve[i] - alone.curve[i]) <= (exactly ? 0 : 0.02 * alone.curve[i])) continue;
    return Invalid("step %d's %s is %.9g, but %.9g alone", i / 2 + 1, i % 2 == 0 ? "loss" : "gradient norm",
                   pipeline.curve[i], alone.curve[i]);
  }
  for (const auto& [name, values] : pipeline.weights) {
    if (exactly && values != alone.weights.at(name)) return Invalid("%s differs", name);
  }
  return absl::OkStatus();
}

class ClusterCheck {
 public:
  ClusterCheck(const Settings& settings, const Cluster& cluster, Peers& peers)
      : settings_(settings), cluster_(cluster), peers_(peers) {
    settings_.seq_length = 64;
    settings_.micro_batches = 2 * peers.size();
    settings_.deterministic = true;
  }

  absl::Status RunAll() {
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kTrain, peers_.size()));
    EP_ASSIGN_OR_RETURN(transport_, ChooseTransport(settings_, spec, cluster_, peers_));
    peers_.StartTraining();
    EP_RETURN_IF_ERROR(CheckLinks());
    peers_.StopTraining();
    const absl::StatusOr<Outcome> alone = TrainAlone();
    EP_RETURN_IF_ERROR(peers_.Agree(alone.status(), "while training alone"));
    EP_RETURN_IF_ERROR(CheckSchedules(*alone));
    EP_RETURN_IF_ERROR(CheckGrids(*alone));
    if (settings_.output_dir)
      EP_RETURN_IF_ERROR(peers_.Agree(peers_.rank() == 0 ? WriteReport() : absl::OkStatus()));
    if (!failures_.empty()) return Invalid("the check failed for %s", absl::StrJoin(failures_, ", "));
    Show("All checks passed.\n");
    return absl::OkStatus();
  }

 private:
  void Show(const std::string& text) const {
    if (peers_.rank() == 0) Print(text);
  }

  // Its tied embeddings use the links between the first rank and the last.
  absl::StatusOr<RunSpec> SpecFor(Command command, int ranks) const {
    ModelConfig model = *FindPreset("tiny");
    model.blocks = 2 * peers_.size();
    model.tied_embeddings = true;
    return ResolveRunSpec(command, settings_, model, ranks, cluster_.device->info().kind,
                          ranks > 1 && NcclUsesOnlySockets(cluster_.ranks));
  }

  absl::Status CheckLinks() {
    EP_ASSIGN_OR_RETURN(const std::vector<LinkReport> links,
                        ProbeLinks(peers_, *cluster_.device, transport_));
    std::vector<std::vector<std::string>> rows = {{"from", "to", "data", "GB/s", "latency us"}};
    for (const LinkReport& link : links) {
      const auto [from, to] = link.route;
      rows.push_back(
          {absl::StrCat(from), absl::StrCat(to),
           link.wrong_words == 0 ? "intact" : absl::StrCat("WRONG in ", link.wrong_words, " words"),
           absl::StrFormat("%.2f", link.gigabytes_per_s), absl::StrFormat("%.0f", link.latency_us)});
      report_["links"].push_back({{"from", from},
                                  {"to", to},
                                  {"wrong_words", link.wrong_words},
                                  {"gigabytes_per_s", link.gigabytes_per_s},
                                  {"latency_us", link.latency_us}});
      if (link.wrong_words != 0)
        failures_.push_back(absl::StrFormat("the link from rank %d to rank %d", from, to));
    }
    Show(links.empty() ? "One rank has no links; start the check with mpirun to try them.\n\n"
                       : absl::StrCat("Links over ", LinkName(settings_, cluster_.device->info().kind),
                                      ", one at a time:\n", FormatTable(rows), "\n"));
    return absl::OkStatus();
  }

  // Every rank trains the whole model on its own device.
  absl::StatusOr<Outcome> TrainAlone() const {
    const auto groups = CreateLocalGroups(1);
    Peers alone(*groups[0], Seconds(settings_.timeout_s));
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kTrain, 1));
    return TrainBriefly(spec, StagedTransport(), alone, cluster_);
  }

  absl::Status CheckSchedules(const Outcome& alone) {
    Show(absl::StrFormat("%d steps of a tiny model, with overlap off and on, against one rank:\n",
                         kCheckSteps));
    for (const std::string& schedule : ScheduleNames()) {
      EP_ASSIGN_OR_RETURN(const std::string verdict, CheckSchedule(schedule, alone));
      Show(absl::StrFormat("%-12s  %s\n", schedule, verdict));
      report_["schedules"][schedule] = verdict;
    }
    Show("\n");
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> CheckSchedule(const std::string& schedule, const Outcome& alone) {
    peers_.StopTraining();
    settings_.schedule = schedule;
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kBench, peers_.size()));
    EP_ASSIGN_OR_RETURN(const Outcome outcome, TrainBriefly(spec, transport_, peers_, cluster_));
    const bool exactly = std::ranges::all_of(cluster_.ranks, [&](const Placement& other) {
      return other.device.name == cluster_.ranks[0].device.name;
    });
    return Verdict("schedule " + schedule, CompareOutcomes(outcome, alone, exactly),
                   exactly ? "equal, bit for bit" : "within 2%, on devices of different kinds");
  }

  // Replicas and tensor groups of two, where the ranks allow.
  absl::Status CheckGrids(const Outcome& alone) {
    settings_.schedule = Variant().schedule;
    for (const auto& [replicas, tensor] : {std::pair(2, 1), {1, 2}, {2, 2}}) {
      if (peers_.size() % (replicas * tensor) != 0) continue;
      peers_.StopTraining();
      settings_.data_parallel_size = replicas;
      settings_.tensor_parallel_size = tensor;
      settings_.micro_batches = 2 * peers_.size() / replicas;
      EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kBench, peers_.size()));
      EP_ASSIGN_OR_RETURN(const Transport transport, ChooseTransport(settings_, spec, cluster_, peers_));
      EP_ASSIGN_OR_RETURN(const Outcome outcome, TrainBriefly(spec, transport, peers_, cluster_));
      const std::string name =
          absl::StrFormat("%d data x %d pipeline x %d tensor", replicas, spec.ranks, tensor);
      const std::string verdict =
          Verdict("the grid of " + name, CompareOutcomes(outcome, alone, /*exactly=*/false), "within 2%");
      Show(absl::StrFormat("%s  %s\n", name, verdict));
      report_["grids"][name] = verdict;
    }
    if (report_.contains("grids")) Show("\n");
    return absl::OkStatus();
  }

  // Collective. Notes a failure of `what`.
  std::string Verdict(const std::string& what, const absl::Status& mine, const char* if_right) {
    const absl::Status same = peers_.Agree(mine, "while comparing");
    if (same.ok()) return if_right;
    failures_.push_back(what);
    return absl::StrCat("WRONG: ", same.message());
  }

  absl::Status WriteReport() const {
    EP_ASSIGN_OR_RETURN(const OutputFolder output, OutputFolder::Create(settings_.output_dir, {}));
    return output.Write("check.json", JsonText(report_, 2));
  }

  Settings settings_;
  const Cluster& cluster_;
  Peers& peers_;
  Transport transport_;
  nlohmann::ordered_json report_ = {{"links", nlohmann::ordered_json::array()}};
  std::vector<std::string> failures_;
};

}  // namespace

absl::Status CheckCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(const Cluster cluster, JoinCluster(settings, peers));
  if (peers.rank() == 0) Print(FormatTable(PlacementRows(cluster)) + "\n");
  return ClusterCheck(settings, cluster, peers).RunAll();
}

}  // namespace eagerpipe
