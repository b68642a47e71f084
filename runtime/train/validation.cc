#include "runtime/train/validation.h"

#include <algorithm>
#include <vector>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

void Accumulate(const Evaluation& part, Evaluation& sum) {
  sum.loss_sum += part.loss_sum;
  sum.targets += part.targets;
}

double MeanLoss(const Evaluation& sum) { return sum.loss_sum / static_cast<double>(sum.targets); }

}  // namespace

void Validation::AddTo(nlohmann::ordered_json& json, const std::string& prefix) const {
  json[prefix + "val_loss"] = loss;
  if (!loss_by_source.empty()) json[prefix + "val_loss_by_source"] = loss_by_source;
}

// The head adds up the loss of a whole batch, so a batch holds samples of one source only.
absl::StatusOr<Validation> Validate(Run& run, const Dataset& data, int64_t samples, const std::string& when,
                                    const ValidationProgress& on_batch) {
  const int64_t batch = run.spec().samples_per_step(), mine = run.spec().FirstSampleOf(run.peers().rank());
  const std::vector<Dataset> sources = data.BySource(samples);
  Evaluation total;
  std::map<std::string, Evaluation> by_source;
  int64_t done = 0;
  for (const Dataset& source : sources) {
    for (int64_t position = 0; position < source.samples_per_epoch(); position += batch) {
      EP_RETURN_IF_ERROR(
          run.peers().Agree(source.FillWithoutRepeats(position + mine, run.trainer().batch()), when));
      const Evaluation part = run.trainer().Evaluate(when);
      Accumulate(part, total);
      if (sources.size() > 1) Accumulate(part, by_source[source.name()]);
      done += std::min(batch, source.samples_per_epoch() - position);
      if (on_batch) on_batch(done);
    }
  }
  Validation validation{MeanLoss(total), total.targets};
  for (const auto& [name, sum] : by_source) validation.loss_by_source[name] = MeanLoss(sum);
  return validation;
}

}  // namespace eagerpipe
