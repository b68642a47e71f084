#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/pipeline_setup.h"
#include "launch/resolve.h"
#include "launch/run.h"
#include "launch/trial_run.h"
#include "runtime/profile/link_probe.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

constexpr int kExactSteps = 4, kStepsAsInTraining = 2;

// As in "2 data x 1 pipeline x 4 tensor".
std::string GridName(const Grid& grid) {
  return absl::StrFormat("%d data x %d pipeline x %d tensor", grid.replicas, grid.pipeline, grid.tensor);
}

class ClusterCheck {
 public:
  ClusterCheck(const Settings& settings, Cluster& cluster, Peers& peers)
      : settings_(settings), cluster_(cluster), peers_(peers), model_(*FindPreset("tiny")) {
    settings_.seq_length = 64;
    settings_.deterministic = true;
    model_.blocks = 2 * peers.size();
    model_.tied_embeddings = true;  // which uses the links between the first rank and the last
  }

  absl::Status RunAll() {
    EP_RETURN_IF_ERROR(CheckLinks());
    EP_ASSIGN_OR_RETURN(const Outcome alone, Alone(kExactSteps));
    EP_RETURN_IF_ERROR(CheckSchedules(alone));
    EP_RETURN_IF_ERROR(CheckSmallGrids(alone));
    EP_RETURN_IF_ERROR(CheckAsInTraining());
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

  Grid Pipeline() const { return {1, peers_.size(), 1}; }

  // Every grid takes the same samples in a step. `bench` runs with overlap off and on.
  absl::StatusOr<RunSpec> SpecFor(Command command, const Grid& grid) const {
    Settings settings = settings_;
    settings.data_parallel_size = grid.replicas;
    settings.tensor_parallel_size = grid.tensor;
    settings.micro_batches = 2 * peers_.size() / grid.replicas;
    EP_ASSIGN_OR_RETURN(RunSpec spec,
                        ResolveRunSpec(command, settings, model_, grid.size(), cluster_.device->info().kind,
                                       grid.size() > 1 && NcclUsesOnlySockets(cluster_.ranks)));
    spec.separate_documents = packed_;
    return spec;
  }

  // Every rank trains the whole model on its own device.
  absl::StatusOr<Outcome> Alone(int steps) {
    peers_.StopTraining();
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kTrain, {1, 1, 1}));
    absl::StatusOr<Outcome> outcome = TrainAlone(settings_, spec, steps, cluster_, peers_.rank());
    EP_RETURN_IF_ERROR(peers_.Agree(outcome.status(), "while training alone"));
    return outcome;
  }

  absl::StatusOr<Outcome> Together(Command command, const Grid& grid, int steps) {
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(command, grid));
    EP_ASSIGN_OR_RETURN(Outcome outcome, TrainBriefly(settings_, spec, steps, cluster_, peers_));
    PrintWarnings(outcome.warnings, peers_);
    return outcome;
  }

  absl::Status CheckLinks() {
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kTrain, Pipeline()));
    EP_ASSIGN_OR_RETURN(const Transport transport, ChooseTransport(settings_, spec, cluster_, peers_));
    peers_.StartTraining();
    EP_ASSIGN_OR_RETURN(const std::vector<LinkReport> links, ProbeLinks(peers_, *cluster_.device, transport));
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

  absl::Status CheckSchedules(const Outcome& alone) {
    Show(absl::StrFormat("%d steps of a tiny model, with overlap off and on, against one rank:\n",
                         kExactSteps));
    const bool exactly = std::ranges::all_of(cluster_.ranks, [&](const Placement& other) {
      return other.device.name == cluster_.ranks[0].device.name;
    });
    for (const std::string& schedule : ScheduleNames()) {
      settings_.schedule = schedule;
      EP_ASSIGN_OR_RETURN(const Outcome outcome, Together(kBench, Pipeline(), kExactSteps));
      const std::string verdict =
          Verdict("schedule " + schedule, CompareOutcomes(outcome, alone, exactly),
                  exactly ? "equal, bit for bit" : "within 2%, on devices of different kinds");
      Show(absl::StrFormat("%-12s  %s\n", schedule, verdict));
      report_["schedules"][schedule] = verdict;
    }
    settings_.schedule = Variant().schedule;
    Show("\n");
    return absl::OkStatus();
  }

  // Replicas and tensor groups of two, where the ranks allow.
  absl::Status CheckSmallGrids(const Outcome& alone) {
    for (const auto& [replicas, tensor] : {std::pair(2, 1), {1, 2}, {2, 2}}) {
      if (peers_.size() % (replicas * tensor) != 0) continue;
      const Grid grid{replicas, peers_.size() / (replicas * tensor), tensor};
      EP_ASSIGN_OR_RETURN(const Outcome outcome, Together(kBench, grid, kExactSteps));
      const std::string verdict = Verdict("the grid of " + GridName(grid),
                                          CompareOutcomes(outcome, alone, /*exactly=*/false), "within 2%");
      Show(absl::StrFormat("%s  %s\n", GridName(grid), verdict));
      report_["grids"][GridName(grid)] = verdict;
    }
    if (report_.contains("grids")) Show("\n");
    return absl::OkStatus();
  }

  // The largest power of two, up to 8, that keeps every tensor group inside a host.
  int WidestTensorGroup() const {
    int size = 8;
    while (peers_.size() % size != 0 ||
           TensorGroupAcrossHosts(cluster_.ranks, {1, peers_.size() / size, size}))
      size /= 2;
    return size;
  }

  // What `--deterministic` leaves out: tuned matmuls, cuDNN inside CUDA graphs, ragged attention, and NCCL's
  // own sums over the widest groups.
  absl::Status CheckAsInTraining() {
    const int ranks = peers_.size(), tensor = WidestTensorGroup();
    settings_.deterministic = false;
    settings_.seq_length = 128;  // the shortest that goes into graphs
    model_.blocks = ranks;
    model_.kv_heads = tensor;
    model_.heads = 2 * tensor;
    model_.head_dim = 64;
    model_.ffn = 256;
    std::vector<Grid> grids = {Pipeline()};
    if (ranks > 1) grids.push_back({ranks, 1, 1});
    if (tensor > 1) grids.push_back({1, ranks / tensor, tensor});
    Show(absl::StrFormat("%d steps as `train` runs them, against one rank:\n", kStepsAsInTraining));
    for (const bool packed : {false, true}) {
      packed_ = packed;
      EP_ASSIGN_OR_RETURN(const Outcome alone, Alone(kStepsAsInTraining));
      if (packed) grids.resize(1);
      for (const Grid& grid : grids) {
        EP_ASSIGN_OR_RETURN(const Outcome outcome, Together(kTrain, grid, kStepsAsInTraining));
        const std::string name = GridName(grid) + (packed ? ", packed" : "");
        const std::string verdict =
            Verdict("training as " + name, CompareOutcomes(outcome, alone, /*exactly=*/false), "within 2%");
        Show(absl::StrFormat("%s  %s%s%s\n", name, verdict,
                             outcome.attention.empty() ? "" : "; attention by ", outcome.attention));
        report_["as_in_training"][name] = verdict;
      }
    }
    Show("\n");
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
    EP_ASSIGN_OR_RETURN(const OutputLock lock,
                        LockOutputFolder(*settings_.output_dir, LockPatience(settings_)));
    EP_ASSIGN_OR_RETURN(const OutputFolder output, OutputFolder::Create(settings_.output_dir, {}));
    return output.Write("check.json", JsonText(report_, 2));
  }

  Settings settings_;
  Cluster& cluster_;
  Peers& peers_;
  ModelConfig model_;
  bool packed_ = false;
  nlohmann::ordered_json report_ = {{"links", nlohmann::ordered_json::array()}};
  std::vector<std::string> failures_;
};

}  // namespace

absl::Status CheckCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(Cluster cluster, JoinCluster(settings, peers));
  if (peers.rank() == 0) Print(FormatTable(PlacementRows(cluster)) + "\n");
  return ClusterCheck(settings, cluster, peers).RunAll();
}

}  // namespace eagerpipe
