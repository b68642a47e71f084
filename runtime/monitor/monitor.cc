#include "runtime/monitor/monitor.h"

#include <glog/logging.h>

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/profile/exchange.h"

namespace eagerpipe::monitor {
namespace {

// Every rank's values end to end on rank 0, and nothing on the others.
template <typename Value>
std::vector<Value> GatherOnFirstRank(const std::vector<Value>& values, Peers& peers,
                                     const std::string& when) {
  return UnpackValues<Value>(absl::StrJoin(CollectOnFirstRank(peers, PackValues<Value>(values), when), ""));
}

}  // namespace

Monitor::Monitor(const RunSpec& spec, const Layout& layout, Peers& peers)
    : spec_(spec),
      layout_(layout),
      peers_(peers),
      catalogue_(spec, layout.table),
      tracing_(Selection::ForTracing(catalogue_)) {}

absl::StatusOr<Selection> Monitor::Read(const std::string& text, int64_t first_step) const {
  EP_ASSIGN_OR_RETURN(Config config, ParseConfig(text, peers_.size()));
  config.steps.first = std::max(config.steps.first, first_step);
  return Selection::Create(std::move(config), catalogue_);
}

absl::Status Monitor::Start(Trainer& trainer, Device& device, const std::filesystem::path& folder,
                            int64_t first_step) {
  trainer_ = &trainer;
  if (peers_.rank() == 0)
    records_.emplace(folder, Labels{catalogue_, layout_.staging, spec_.grid()}, first_step);
  auto recorder = Recorder::Create(catalogue_, spec_, layout_, trainer, device, peers_.rank());
  auto features = WeightFeatures::Create(catalogue_, spec_.grid(), layout_.staging, trainer, device, peers_);
  EP_RETURN_IF_ERROR(
      peers_.Agree(WithContext("--monitor", recorder.ok() ? features.status() : recorder.status())));
  weight_features_ = *std::move(features);
  recorder_ = *std::move(recorder);
  return absl::OkStatus();
}

absl::Status Monitor::Select(Selection selection) {
  selection_ = std::move(selection);
  VLOG(1) << "watching " << selection_->Describe();
  if (!selection_->config().lists_names) return absl::OkStatus();
  return peers_.Agree(records_ ? records_->ListNames() : absl::OkStatus(), "while listing the model's names");
}

// What made one step skip its update often recurs, so the step after it is traced whatever the selection.
void Monitor::BeforeStep(int64_t step) {
  const bool is_asked_for = selection_->config().kinds.any() && selection_->config().steps.Has(step);
  const bool traces = trainer_->skipped_last_step();
  is_watching_ = is_asked_for || traces;
  VLOG(2) << "step " << step << (is_asked_for ? " is watched" : " is not watched")
          << (traces ? ", and is traced after a skipped step" : "");
  std::vector<WeightFeature> features;
  if (is_asked_for)
    features = weight_features_->Measure(*selection_, absl::StrCat("before step ", step, ", in the monitor"));
  if (is_watching_)
    recorder_->BeginStep(is_asked_for ? &*selection_ : nullptr, traces ? &tracing_ : nullptr,
                         std::move(features));
  trainer_->Watch(is_watching_ ? recorder_.get() : nullptr);
}

absl::Status Monitor::AfterStep(int64_t step, bool waits_for_files, std::vector<std::string>& lines) {
  trainer_->Watch(nullptr);
  if (!is_watching_ && !waits_for_files) return absl::OkStatus();
  const std::string when = absl::StrCat("after step ", step, ", in the monitor");
  const Config& config = selection_->config();
  absl::Status status;
  if (is_watching_) {
    StepReadings readings = recorder_->Results();
    VLOG(2) << "step " << step << ": took " << readings.summaries.size() << " readings";
    readings.summaries = GatherOnFirstRank(readings.summaries, peers_, when);
    if (config.Has(Kind::kUpdate)) readings.histograms = GatherOnFirstRank(readings.histograms, peers_, when);
    if (records_) status = records_->Add(step, std::move(readings), config, lines);
  }
  if (records_ && waits_for_files) status.Update(records_->WaitForFiles());
  return peers_.Agree(status, when);
}

absl::Status Monitor::Finish(std::vector<std::string>& lines) {
  if (records_) std::ranges::move(records_->Recap(), std::back_inserter(lines));
  return peers_.Agree(records_ ? records_->WaitForFiles() : absl::OkStatus(),
                      "after the last step, in the monitor");
}

}  // namespace eagerpipe::monitor
