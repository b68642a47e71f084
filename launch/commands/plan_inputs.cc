#include "launch/commands/plan_inputs.h"

#include "launch/commands/open_run.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// What the data decides is the same on every grid and for every batch.
Settings ForOneRank(Settings settings) {
  settings.data_parallel_size = settings.tensor_parallel_size = settings.global_batch_size = std::nullopt;
  settings.eval_interval = settings.eval_iters = std::nullopt;  // the validation data may be named later
  settings.micro_batches = 1;
  return settings;
}

Settings OnRandomTokens(Settings settings) {
  if (settings.valid_data_path) settings.split = "1,1";
  settings.data_path = settings.valid_data_path = std::nullopt;
  settings.mock_data = true;
  return settings;
}

}  // namespace

absl::StatusOr<PlanInputs> OpenPlanInputs(const Settings& settings, Peers& peers) {
  // A checkpoint may be as absent as the data.
  const absl::StatusOr<Resume> resume =
      Resume::Find({settings.load, settings.save, settings.finetune, settings.reset_data}, peers);
  const std::optional<SavedModel> saved = resume.ok() ? resume->model() : std::nullopt;
  const auto open = [&](const Settings& flags) {
    return OpenInputsToPlan(ForOneRank(flags), saved, PlannedDevice(settings));
  };
  const bool names_data = settings.data_path || settings.mock_data;
  absl::StatusOr<RunInputs> opened = open(names_data ? settings : OnRandomTokens(settings));
  PlanInputs inputs;
  if (names_data && opened.ok()) inputs.dataset = std::move(opened->dataset);
  if (names_data && !opened.ok()) {
    inputs.data_error = std::string(opened.status().message());
    opened = open(OnRandomTokens(settings));
  }
  EP_RETURN_IF_ERROR(opened.status());
  inputs.model = opened->model.config;
  inputs.model.vocabulary = opened->spec.model.vocabulary;
  inputs.is_pretrained = opened->model.folder.has_value();
  inputs.separate_documents = opened->spec.separate_documents;
  inputs.evaluates = opened->spec.evaluates;
  return inputs;
}

}  // namespace eagerpipe
