#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "launch/commands/commands.h"
#include "launch/commands/open_run.h"
#include "launch/commands/trial_run.h"
#include "launch/console/console.h"
#include "launch/console/describe.h"
#include "launch/console/training_console.h"
#include "launch/flags/resolve.h"
#include "launch/flags/run_options.h"
#include "models/families/hf_config.h"
#include "models/families/registry.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/profile/link_probe.h"
#include "runtime/report/output_folder.h"
#include "runtime/train/pipeline_setup.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

constexpr int kExactSteps = 4, kStepsAsInTraining = 2;

// As in "2 data x 1 pipeline x 4 tensor".
std::string GridName(const Grid& grid) {
  return absl::StrFormat("%d data x %d pipeline x %d tensor", grid.dp_size, grid.pp_size, grid.tp_size);
}

class ClusterCheck {
 public:
  ClusterCheck(const Settings& settings, Cluster& cluster, Peers& peers)
      : settings_(settings), cluster_(cluster), peers_(peers), console_(peers.rank()) {
    settings_.seq_length = 64;
    settings_.deterministic = true;
  }

  absl::Status RunAll() {
    EP_RETURN_IF_ERROR(UseTinyModel({{"num_hidden_layers", 2 * peers_.size()}}));
    EP_RETURN_IF_ERROR(CheckLinks());
    EP_ASSIGN_OR_RETURN(const Outcome alone, Alone(kExactSteps));
    EP_RETURN_IF_ERROR(CheckSchedules(alone));
    EP_RETURN_IF_ERROR(CheckSmallGrids(alone));
    EP_RETURN_IF_ERROR(CheckAsInTraining());
    if (settings_.output_dir)
      EP_RETURN_IF_ERROR(peers_.Agree(peers_.rank() == 0 ? WriteReport() : absl::OkStatus()));
    if (!failures_.empty()) return Invalid("the check failed for %s", absl::StrJoin(failures_, ", "));
    console_.Print("All checks passed.\n");
    return absl::OkStatus();
  }

 private:
  // With these keys of its config.json changed. Tied embeddings use the links between the first pipeline rank
  // and the last.
  absl::Status UseTinyModel(nlohmann::json keys) {
    keys["tie_word_embeddings"] = true;
    EP_ASSIGN_OR_RETURN(model_, WithKeys(*FindPreset("tiny"), keys));
    return absl::OkStatus();
  }

  Grid Pipeline() const { return {1, peers_.size(), 1}; }

  // Every grid takes the same samples in a step. `bench` runs with overlap off and on.
  absl::StatusOr<RunSpec> SpecFor(Command command, const Grid& grid) const {
    Settings settings = settings_;
    settings.data_parallel_size = grid.dp_size;
    settings.tensor_parallel_size = grid.tp_size;
    settings.micro_batches = 2 * peers_.size() / grid.dp_size;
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
    console_.Warn(outcome.warnings);
    return outcome;
  }

  absl::Status CheckLinks() {
    EP_ASSIGN_OR_RETURN(const RunSpec spec, SpecFor(kTrain, Pipeline()));
    EP_ASSIGN_OR_RETURN(const Transport transport,
                        ChooseTransport(PipelineOptionsOf(settings_, spec.device), spec, cluster_, peers_));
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
    console_.Print(links.empty()
                       ? "One rank has no links; start the check with mpirun to try them.\n\n"
                       : absl::StrCat("Links over ", LinkName(settings_, cluster_.device->info().kind),
                                      ", one at a time:\n", FormatTable(rows), "\n"));
    return absl::OkStatus();
  }

  absl::Status CheckSchedules(const Outcome& alone) {
    console_.Print(absl::StrFormat("%d steps of a tiny model, with overlap off and on, against one rank:\n",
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
      console_.Print(absl::StrFormat("%-12s  %s\n", schedule, verdict));
      report_["schedules"][schedule] = verdict;
    }
    settings_.schedule = ScheduleChoice().name;
    console_.Print("\n");
    return absl::OkStatus();
  }

  // Data- and tensor-parallel sizes of two, where the ranks allow.
  absl::Status CheckSmallGrids(const Outcome& alone) {
    for (const auto& [dp_size, tp_size] : {std::pair(2, 1), {1, 2}, {2, 2}}) {
      if (peers_.size() % (dp_size * tp_size) != 0) continue;
      const Grid grid{dp_size, peers_.size() / (dp_size * tp_size), tp_size};
      EP_ASSIGN_OR_RETURN(const Outcome outcome, Together(kBench, grid, kExactSteps));
      const std::string verdict = Verdict("the grid of " + GridName(grid),
                                          CompareOutcomes(outcome, alone, /*exactly=*/false), "within 2%");
      console_.Print(absl::StrFormat("%s  %s\n", GridName(grid), verdict));
      report_["grids"][GridName(grid)] = verdict;
    }
    if (report_.contains("grids")) console_.Print("\n");
    return absl::OkStatus();
  }

  // The largest power of two, up to 8, that keeps every tensor-parallel group inside a host.
  int LargestTpSize() const {
    int size = 8;
    while (peers_.size() % size != 0 ||
           TensorGroupAcrossHosts(cluster_.ranks, {1, peers_.size() / size, size}))
      size /= 2;
    return size;
  }

  // What `--deterministic` leaves out: tuned matmuls, cuDNN inside CUDA graphs, ragged attention, and NCCL's
  // own reduce-scatters and all-reduces in the largest groups.
  absl::Status CheckAsInTraining() {
    const int ranks = peers_.size(), tp_size = LargestTpSize();
    settings_.deterministic = false;
    settings_.seq_length = 128;  // the shortest that goes into graphs
    EP_RETURN_IF_ERROR(UseTinyModel({{"num_hidden_layers", ranks},
                                     {"num_key_value_heads", tp_size},
                                     {"num_attention_heads", 2 * tp_size},
                                     {"head_dim", 64},
                                     {"intermediate_size", 256}}));
    std::vector<Grid> grids = {Pipeline()};
    if (ranks > 1) grids.push_back({ranks, 1, 1});
    if (tp_size > 1) grids.push_back({1, ranks / tp_size, tp_size});
    console_.Print(absl::StrFormat("%d steps as `train` runs them, against one rank:\n", kStepsAsInTraining));
    for (const bool packed : {false, true}) {
      packed_ = packed;
      EP_ASSIGN_OR_RETURN(const Outcome alone, Alone(kStepsAsInTraining));
      if (packed) grids.resize(1);
      for (const Grid& grid : grids) {
        EP_ASSIGN_OR_RETURN(const Outcome outcome, Together(kTrain, grid, kStepsAsInTraining));
        const std::string name = GridName(grid) + (packed ? ", packed" : "");
        const std::string verdict =
            Verdict("training as " + name, CompareOutcomes(outcome, alone, /*exactly=*/false), "within 2%");
        console_.Print(absl::StrFormat("%s  %s%s%s\n", name, verdict,
                                       outcome.attention.empty() ? "" : "; attention by ",
                                       outcome.attention));
        report_["as_in_training"][name] = verdict;
      }
    }
    console_.Print("\n");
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
  TrainingConsole console_;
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
