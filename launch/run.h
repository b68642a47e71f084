#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/pipeline_setup.h"
#include "launch/settings.h"
#include "models/hf_config.h"
#include "runtime/cluster.h"
#include "runtime/data/dataset.h"
#include "runtime/profile/output_folder.h"
#include "runtime/profile/profiled_run.h"
#include "runtime/profile/profiler.h"
#include "runtime/trainer.h"

namespace eagerpipe {

// Collective, on the devices that the flags ask for.
absl::StatusOr<Cluster> JoinCluster(const Settings& settings, Peers& peers);

// A table of each rank's host and device.
std::vector<std::vector<std::string>> PlacementRows(const Cluster& cluster);

// What one rank measured under one variant.
struct RankReport {
  StepTiming timing;                // its median step
  int64_t peak_memory_bytes = 0;    // the arena's high-water mark
  int64_t device_memory_bytes = 0;  // in use on its GPU by all processes, as the driver reports it
  MemoryUse memory;
  ProfilerCost profiler;
  double event_ms = 0;  // see `TimeAnEvent`
};

// What a checkpoint says of the model.
struct SavedModel {
  ModelSource source;                                     // stands in for a missing --model
  int first_vocabulary = 0;                               // see `Manifest`
  bool may_grow = false;                                  // the run starts a new phase
  std::optional<std::filesystem::path> tokenizer_folder;  // what the data must fit, in place of --model's
};

// What `train` and `bench` share: the way from flags to a ready trainer, and the reports at the end. Calls
// that return a status are collective, and give every rank the same one.
class Run {
 public:
  // `settings` and `peers` outlive this.
  Run(Command command, const Settings& settings, Peers& peers)
      : command_(command), settings_(settings), peers_(peers) {}

  // Opens the devices, the model's config and the data, connects the ranks and lays the run out.
  absl::Status Prepare(const std::optional<SavedModel>& saved = std::nullopt);

  // Prints the start-up table and builds the trainer. If a checkpoint will follow, --model's weights are not
  // read.
  absl::Status Start(bool checkpoint_follows = false);

  absl::Status OpenOutput(const Lineage& lineage = {});

  // Fills the trainer's batch for `step`, with the samples from `position` on. Also passes on `earlier`, this
  // rank's error since the last call.
  absl::Status LoadBatch(int64_t step, int64_t position, absl::Status earlier = absl::OkStatus());

  // The mean loss over the targets of the first --eval-iters batches of validation data. It takes the
  // trainer's batch, and needs `RunSpec::evaluates`.
  absl::StatusOr<double> ValidationLoss(int64_t step);

  // Every rank's report on the steps that its profiler has settled, after `warm_up` of them.
  std::vector<RankReport> GatherReports(int variant, int64_t warm_up);

  // Writes a record on rank 0.
  absl::Status WriteJson(const std::string& name, const nlohmann::ordered_json& json);

  double TokensPerSecond(double step_ms) const;

  // Model FLOPs over the GPUs' peak. Unknown on the CPU, and on a GPU whose peak is not known.
  std::optional<double> Mfu(double tokens_per_s) const;

  nlohmann::ordered_json SettingsJson() const;
  nlohmann::ordered_json RanksJson(const std::vector<RankReport>& reports) const;

  // A variant's totals and ranks, for the report.
  nlohmann::ordered_json CaseJson(int variant, const std::vector<RankReport>& reports) const;
  ProfiledRun Profiled(int variant) const;

  bool is_first_rank() const { return peers_.rank() == 0; }
  const ModelSource& model() const { return model_; }  // `spec().model` may have a larger vocabulary
  Device& device() { return *cluster_.device; }
  const RunSpec& spec() const { return spec_; }
  const Layout& layout() const { return setup_.layout; }
  const Dataset& dataset() const { return *dataset_; }
  Trainer& trainer() { return *trainer_; }
  Profiler& profiler() { return *profiler_; }
  OutputFolder& output() { return *output_; }  // on rank 0

 private:
  absl::Status PrepareLocally(const std::optional<SavedModel>& saved);
  absl::StatusOr<ModelConfig> FitModelToData(const std::optional<SavedModel>& saved);
  absl::Status CheckSameData();
  absl::Status LockOutput(const std::filesystem::path& folder);
  absl::Status OpenOutputLocally(const Lineage& lineage);
  std::string Link() const;
  std::string StartUpText(bool checkpoint_follows) const;

  Command command_;
  const Settings& settings_;
  Peers& peers_;
  Cluster cluster_;
  ModelSource model_;
  int added_tokens_ = 0;  // by this run
  RunSpec spec_;
  PipelineSetup setup_;
  std::optional<Dataset> dataset_, validation_;
  std::unique_ptr<Trainer> trainer_;
  std::optional<Profiler> profiler_;
  double event_ms_ = 0;
  OutputLock output_lock_;
  std::optional<OutputFolder> output_;
};

}  // namespace eagerpipe
