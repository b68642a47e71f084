#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/settings.h"
#include "models/hf_config.h"
#include "runtime/cluster.h"
#include "runtime/data/dataset.h"
#include "runtime/profile/output_folder.h"
#include "runtime/trainer.h"

namespace eagerpipe {

// What one rank measured under one variant.
struct RankReport {
  StepTiming timing;                // its median step
  int64_t peak_memory_bytes = 0;    // the arena's high-water mark
  int64_t device_memory_bytes = 0;  // in use on its GPU by all processes, as the driver reports it
};

// What `train` and `bench` share: the way from flags to a ready trainer, and the reports at the end. Calls
// that return a status are collective, and give every rank the same one.
class Run {
 public:
  // `settings` and `peers` outlive this.
  Run(Command command, const Settings& settings, Peers& peers)
      : command_(command), settings_(settings), peers_(peers) {}

  // Opens the devices, the model's config and the data, and lays the run out. Everything here is quick.
  absl::Status Prepare();

  // Prints the start-up table, builds the trainer, and makes the output folder.
  absl::Status Start();

  // Fills the trainer's batch for `step`. Also passes on `earlier`, this rank's error since the last call.
  absl::Status LoadBatch(int64_t step, absl::Status earlier = absl::OkStatus());

  // Every rank's report on the steps that it timed.
  std::vector<RankReport> GatherReports(const std::vector<StepTiming>& steps, int variant);

  // Writes a record on rank 0.
  absl::Status WriteJson(const std::string& name, const nlohmann::ordered_json& json);

  double TokensPerSecond(double step_ms) const;

  // Model FLOPs over the GPUs' peak. Unknown on the CPU, and on a GPU whose peak is not known.
  std::optional<double> Mfu(double tokens_per_s) const;

  nlohmann::ordered_json SettingsJson() const;
  nlohmann::ordered_json RanksJson(const std::vector<RankReport>& reports) const;

  bool is_first_rank() const { return peers_.rank() == 0; }
  const RunSpec& spec() const { return spec_; }
  const Layout& layout() const { return layout_; }
  const Dataset& dataset() const { return *dataset_; }
  Trainer& trainer() { return *trainer_; }
  OutputFolder& output() { return *output_; }  // on rank 0

 private:
  absl::Status CheckSameSettings();
  absl::Status PrepareLocally();
  absl::Status OpenOutput();
  std::string Link() const;
  std::string StartUpText() const;

  Command command_;
  const Settings& settings_;
  Peers& peers_;
  Cluster cluster_;
  ModelSource model_;
  RunSpec spec_;
  Layout layout_;
  std::optional<Dataset> dataset_;
  std::unique_ptr<Trainer> trainer_;
  std::optional<OutputFolder> output_;
};

}  // namespace eagerpipe
