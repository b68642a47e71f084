#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/families/hf_config.h"
#include "runtime/checkpoint/base_model.h"
#include "runtime/data/dataset.h"
#include "runtime/engine/cluster.h"
#include "runtime/engine/trainer.h"
#include "runtime/profile/profiled_run.h"
#include "runtime/profile/profiler.h"
#include "runtime/report/output_folder.h"
#include "runtime/train/console.h"
#include "runtime/train/pipeline_setup.h"

namespace eagerpipe {

// The model and the data, as this rank has opened them.
struct RunInputs {
  std::optional<std::string> model_name;  // as the user gave it; without one, the model is a checkpoint's
  ModelSource model;
  int added_tokens = 0;  // the rows that this run adds to the embedding, for the data's tokenizer
  RunSpec spec;          // its model has those rows
  Dataset dataset;
  std::optional<Dataset> validation;
  std::optional<BaseModel> base;              // if some weights are frozen
  std::optional<std::string> adapter_folder;  // PEFT's, where the adapters start from
};

struct RunOptions {
  PipelineOptions pipeline;
  uint64_t seed = 0;
  AdamOptions adam;
  int64_t eval_batches = 0;  // the most in a validation loss

  std::optional<std::string> output_dir, tensorboard_dir;
  Seconds lock_patience{};
  nlohmann::ordered_json settings;  // as the records quote them
  std::string flag_file;            // the text of run.flags
};

// One rank's trainer, with the data that it reads, its profiler and the output folder. Every command that
// runs a model on data makes one, and takes the steps itself. Calls that return a status are collective, and
// give every rank the same one.
class Run {
 public:
  // Connects the ranks and lays the run out. Nothing large is allocated yet. `peers` outlives the result.
  static absl::StatusOr<std::unique_ptr<Run>> Create(Cluster cluster, RunInputs inputs, RunOptions options,
                                                     Peers& peers, Console& console);

  // Builds the trainer. With `loads_checkpoint` the caller fills its state, so only frozen weights are
  // read.
  absl::Status Start(bool loads_checkpoint);

  absl::Status OpenOutput(const Lineage& lineage, Console& console);

  // Fills the trainer's batch for `step`, with the samples from `position` on. Also passes on `earlier`, this
  // rank's error since the last call.
  absl::Status LoadBatch(int64_t step, int64_t position, absl::Status earlier = absl::OkStatus());

  // Rank 0 writes it into the output folder, after the last step.
  absl::Status WriteJson(const std::string& name, const nlohmann::ordered_json& json);

  double TokensPerSecond(double step_ms) const;

  // Model FLOPs over the GPUs' peak. Unknown on the CPU, and on a GPU whose peak is not known.
  std::optional<double> Mfu(double tokens_per_s) const;

  ProfiledRun Profiled(int plan_index) const;

  Peers& peers() const { return peers_; }
  bool is_first_rank() const { return peers_.rank() == 0; }
  const Cluster& cluster() const { return cluster_; }
  Device& device() const { return *cluster_.device; }
  const RunInputs& inputs() const { return inputs_; }
  const RunOptions& options() const { return options_; }
  const RunSpec& spec() const { return inputs_.spec; }
  const Dataset& dataset() const { return inputs_.dataset; }
  const PipelineSetup& setup() const { return setup_; }
  const Layout& layout() const { return setup_.layout; }

  // After `Start`.
  Trainer& trainer() { return *trainer_; }
  Profiler& profiler() { return *profiler_; }
  double event_ms() const { return event_ms_; }  // see `TimeAnEvent`

  // On rank 0, after `OpenOutput`.
  OutputFolder& output() { return *output_; }

 private:
  Run(Cluster cluster, RunInputs inputs, RunOptions options, Peers& peers)
      : peers_(peers),
        cluster_(std::move(cluster)),
        inputs_(std::move(inputs)),
        options_(std::move(options)) {}

  absl::Status CheckSameData();
  absl::Status LockOutput(const std::filesystem::path& folder);
  absl::Status OpenOutputLocally(const Lineage& lineage, Console& console);

  Peers& peers_;
  Cluster cluster_;
  RunInputs inputs_;
  RunOptions options_;
  PipelineSetup setup_;
  std::unique_ptr<Trainer> trainer_;
  std::optional<Profiler> profiler_;
  double event_ms_ = 0;
  OutputLock output_lock_;
  std::optional<OutputFolder> output_;
};

}  // namespace eagerpipe
