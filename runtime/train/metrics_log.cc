#include "runtime/train/metrics_log.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "models/layers/declaration.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::Status MetricsLog::Open(int64_t first_step) {
  if (!run_.is_first_rank()) return peers_.Agree(absl::OkStatus());
  absl::StatusOr<EventFile> file =
      EventFile::Create(run_.options().tensorboard_dir.value_or(run_.output().path()), first_step);
  EP_RETURN_IF_ERROR(peers_.Agree(file.status()));
  file_ = *std::move(file);
  return absl::OkStatus();
}

absl::Status MetricsLog::AddStep(const StepRecord& record) {
  if (!run_.is_first_rank()) return absl::OkStatus();
  const int64_t step = record.progress.step;
  const StepResult& result = record.result;
  nlohmann::ordered_json line = {{"step", step},
                                 {"loss", result.loss},
                                 {"grad_norm", result.grad_norm},
                                 {"lr", record.learning_rate},
                                 {"consumed_tokens", record.progress.tokens},
                                 {"step_ms", record.step_ms},
                                 {"tokens_per_s", run_.TokensPerSecond(record.step_ms)}};
  if (!result.expert_loads.empty()) {
    line["aux_loss"] = result.aux_loss;
    line["expert_imbalance"] = std::ranges::max(result.expert_loads, {}, &LayerLoad::Imbalance).Imbalance();
  }
  if (result.redone > 0) line["redone"] = result.redone;
  if (result.skipped) line["skipped"] = true;
  for (const auto& [key, value] : line.items()) {
    if (key != "step" && value.is_number()) scalars_.push_back({key, step, value});
  }
  // Readers of the file count on one line a step, so the loss before the first has no line of its own.
  if (record.initial_validation) {
    record.initial_validation->AddTo(line, "initial_");
    AddScalars(*record.initial_validation, step - 1);
  }
  if (record.validation) {
    record.validation->AddTo(line);
    AddScalars(*record.validation, step);
  }
  AddExpertLoads(record, line);
  return run_.output().AppendMetrics(line);
}

// A large model's counts are a hundred times the rest of a line, so few lines have them.
void MetricsLog::AddExpertLoads(const StepRecord& record, nlohmann::ordered_json& line) {
  constexpr int64_t kFirstSteps = 10, kInterval = 50;
  const int64_t step = record.progress.step;
  if (step > kFirstSteps && step % kInterval != 0 && !record.is_last) return;
  for (const LayerLoad& load : record.result.expert_loads) {
    const std::string layer = NameOfLayer(run_.spec().model, load.layer);
    line["expert_load"][layer] = load.counts;
    scalars_.push_back({"expert_imbalance_by_layer/" + layer, step, load.Imbalance()});
  }
}

void MetricsLog::AddScalars(const Validation& validation, int64_t step) {
  scalars_.push_back({"val_loss", step, validation.loss});
  for (const auto& [source, loss] : validation.loss_by_source)
    scalars_.push_back({"val_loss_by_source/" + source, step, loss});
}

void MetricsLog::AverageTimings() {
  constexpr std::array kParts = {std::pair("breakdown/compute_ms", &StepTiming::compute_ms),
                                 std::pair("breakdown/exposed_comm_ms", &StepTiming::exposed_comm_ms),
                                 std::pair("breakdown/hidden_comm_ms", &StepTiming::hidden_comm_ms),
                                 std::pair("breakdown/idle_ms", &StepTiming::idle_ms),
                                 std::pair("breakdown/data_wait_ms", &StepTiming::data_wait_ms)};
  std::vector<double> means;
  for (const StepTiming& timing : timings_) {
    for (const auto& [tag, part] : kParts) means.push_back(timing.*part / peers_.size());
  }
  peers_.Sum(means, absl::StrCat("after step ", timings_.back().step));
  for (size_t i = 0; i < means.size(); ++i)
    scalars_.push_back({kParts[i % kParts.size()].first, timings_[i / kParts.size()].step, means[i]});
  timings_.clear();
}

absl::Status MetricsLog::WriteScalars(bool all) {
  constexpr size_t kStepsPerAllReduce = 10;
  if (timings_.size() >= (all ? 1 : kStepsPerAllReduce)) AverageTimings();
  const std::vector<Scalar> scalars = std::exchange(scalars_, {});
  if (!file_) return absl::OkStatus();
  for (const Scalar& scalar : scalars) file_->AddScalar(scalar.tag, scalar.step, scalar.value);
  return file_->Flush();
}

}  // namespace eagerpipe
