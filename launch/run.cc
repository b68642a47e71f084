#include "launch/run.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "launch/console.h"
#include "launch/data_options.h"
#include "launch/data_vocabulary.h"
#include "launch/describe.h"
#include "launch/flag_parser.h"
#include "launch/resolve.h"
#include "runtime/checkpoint/hf_import.h"

namespace eagerpipe {

std::vector<std::vector<std::string>> PlacementRows(const Cluster& cluster) {
  std::vector<std::vector<std::string>> rows = {{"rank", "host", "device", "uuid"}};
  for (const Placement& placement : cluster.ranks) {
    rows.push_back({absl::StrCat(rows.size() - 1), placement.host, placement.device.name,
                    placement.device.uuid.empty() ? "-" : placement.device.uuid});
  }
  return rows;
}

absl::StatusOr<Cluster> JoinCluster(const Settings& settings, Peers& peers) {
  std::optional<DeviceKind> kind;
  if (settings.device != "auto") kind = settings.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  return JoinCluster(peers, kind, settings.share_gpu);
}

absl::Status Run::Prepare(const std::optional<SavedModel>& saved) {
  EP_ASSIGN_OR_RETURN(cluster_, JoinCluster(settings_, peers_));
  EP_RETURN_IF_ERROR(peers_.Agree(PrepareLocally(saved)));
  EP_RETURN_IF_ERROR(CheckSameData());
  if (settings_.output_dir)
    EP_RETURN_IF_ERROR(peers_.Agree(is_first_rank() ? LockOutput(*settings_.output_dir) : absl::OkStatus()));
  EP_ASSIGN_OR_RETURN(setup_, SetUpPipeline(settings_, spec_, cluster_, peers_));
  PrintWarnings(setup_.warnings, peers_);
  return absl::OkStatus();
}

absl::Status Run::CheckSameData() {
  for (const auto& [flag, data] : {std::pair("data-path", &dataset_), {"valid-data-path", &validation_}}) {
    const std::vector<std::string> prints =
        peers_.Gather(*data ? (*data)->Fingerprint() : "", "while starting");
    if (std::ranges::count(prints, prints[0]) != peers_.size())
      return Invalid("the ranks see different files at --%s; give every host the same data", flag);
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> Run::FitModelToData(const std::optional<SavedModel>& saved) {
  ModelConfig config = model_.config;
  if (saved && config.vocabulary >= saved->first_vocabulary)
    config.vocabulary = std::max(config.vocabulary, saved->source.config.vocabulary);
  EP_ASSIGN_OR_RETURN(const std::vector<TokenFile> files, OpenTokenFiles(command_, settings_));
  EP_ASSIGN_OR_RETURN(
      const int needed,
      VocabularyFor(files, saved && saved->tokenizer_folder ? saved->tokenizer_folder : model_.folder,
                    config.vocabulary));
  if (!saved || saved->may_grow) added_tokens_ = needed - std::exchange(config.vocabulary, needed);
  EP_RETURN_IF_ERROR(CheckConfig(config));
  return config;
}

absl::Status Run::PrepareLocally(const std::optional<SavedModel>& saved) {
  const DeviceInfo& first_device = cluster_.ranks[0].device;
  EP_ASSIGN_OR_RETURN(model_, saved && !settings_.model ? saved->source : ResolveModel(settings_));
  EP_ASSIGN_OR_RETURN(const ModelConfig config, FitModelToData(saved));
  EP_ASSIGN_OR_RETURN(spec_, ResolveRunSpec(command_, settings_, config, peers_.size(), first_device.kind,
                                            NcclUsesOnlySockets(cluster_.ranks)));
  EP_ASSIGN_OR_RETURN(dataset_, OpenDataset(command_, settings_, model_, spec_));
  spec_.separate_documents = dataset_->separates_documents();
  if (command_ != kTrain) return absl::OkStatus();
  EP_ASSIGN_OR_RETURN(validation_, OpenValidation(settings_, model_, spec_));
  spec_.evaluates = validation_.has_value();
  if (validation_) spec_.separate_documents |= validation_->separates_documents();
  if (!validation_ && (settings_.eval_interval || settings_.eval_iters)) {
    return Invalid("--%s needs validation data: give --valid-data-path, or --split as in 99,1",
                   settings_.eval_interval ? "eval-interval" : "eval-iters");
  }
  return absl::OkStatus();
}

std::string Run::Link() const { return LinkName(settings_, cluster_.device->info().kind); }

absl::Status Run::Start(bool checkpoint_follows) {
  if (is_first_rank() && !settings_.json) Print(StartUpText(checkpoint_follows));
  TrainerOptions options{.seed = static_cast<uint64_t>(settings_.seed),
                         .adam = {settings_.adam_beta1, settings_.adam_beta2, settings_.adam_eps,
                                  settings_.weight_decay, settings_.clip_grad},
                         .attention = setup_.attention};
  if (model_.folder && !checkpoint_follows) options.load_weights = HfLoader(*model_.folder, model_.config);
  EP_ASSIGN_OR_RETURN(
      trainer_, Trainer::Create(spec_, layout(), options, *setup_.communicators, peers_, *cluster_.device));
  profiler_.emplace(spec_.grid(), layout().plans, peers_);
  event_ms_ = TimeAnEvent(device(), trainer_->stream());
  return absl::OkStatus();
}

absl::Status Run::OpenOutput(const Lineage& lineage) {
  return peers_.Agree(is_first_rank() ? OpenOutputLocally(lineage) : absl::OkStatus());
}

absl::Status Run::LockOutput(const std::filesystem::path& folder) {
  EP_ASSIGN_OR_RETURN(output_lock_, LockOutputFolder(folder, LockPatience(settings_)));
  return absl::OkStatus();
}

absl::Status Run::OpenOutputLocally(const Lineage& lineage) {
  EP_ASSIGN_OR_RETURN(output_, OutputFolder::Create(settings_.output_dir, lineage));
  if (!output_lock_) EP_RETURN_IF_ERROR(LockOutput(output_->path()));
  if (!settings_.json) {
    const auto& earlier = output_->earlier_run();
    Print(absl::StrCat("Records go to ", output_->path().string(),
                       earlier ? "; an earlier run's were moved to " + earlier->string() : "", "\n\n"));
  }
  if (spec_.measures_costs)
    EP_RETURN_IF_ERROR(output_->Write("costs.json", JsonText(CostsToJson(layout().machine, spec_), 2)));
  return output_->Write("run.flags", FlagFileText(command_, settings_));
}

std::string Run::StartUpText(bool checkpoint_follows) const {
  std::string text = DescribeRun(settings_.model.value_or("the checkpoint's"),
                                 checkpoint_follows ? "saved"
                                 : model_.folder    ? "pretrained"
                                                    : "random",
                                 spec_);
  if (added_tokens_ > 0) {
    absl::StrAppendFormat(
        &text, "          the embedding grows by %d rows, for the tokens that the data's tokenizer adds\n",
        added_tokens_);
  }
  absl::StrAppend(&text, "Data      ", dataset_->Describe(), "\n");
  if (validation_) absl::StrAppend(&text, "Held out  ", validation_->Describe(), "\n");
  if (peers_.size() > 1)
    absl::StrAppend(
        &text, "Link      ", Link(),
        settings_.link_delay_ms > 0 ? absl::StrFormat(", delayed by %g ms", settings_.link_delay_ms) : "",
        "\n");
  if (setup_.attention) absl::StrAppend(&text, "Attention ", DescribeByRank(setup_.attention_names), "\n");

  std::vector<std::vector<std::string>> rows = PlacementRows(cluster_);
  const Grid grid = spec_.grid();
  const bool is_wide = grid.size() > grid.pipeline;
  if (is_wide) rows[0].emplace_back("data,pipeline,tensor");
  rows[0].insert(rows[0].end(), {"layers", "memory"});
  for (int rank = 0; rank < peers_.size(); ++rank) {
    const GridPlace place = grid.PlaceOf(rank);
    std::vector<std::string>& row = rows[rank + 1];
    if (is_wide)
      row.push_back(absl::StrCat(place.replica.index, ",", place.pipeline, ",", place.tensor.index));
    row.push_back(DescribeLayers(spec_, layout(), place.pipeline));
    row.push_back(FormatBytes(layout().ArenaBytes(place.pipeline)));
  }
  return text + "\n" + FormatTable(rows) + "\n";
}

absl::Status Run::LoadBatch(int64_t step, int64_t position, absl::Status earlier) {
  const std::string when = absl::StrCat("before step ", step);
  peers_.watchdog().Report(when + ", reading data");
  const double started = HostMilliseconds();
  earlier.Update(dataset_->Fill(position + spec_.FirstSampleOf(peers_.rank()), trainer_->batch()));
  profiler_->AddDataRead(step, {started, HostMilliseconds()});
  return peers_.Agree(earlier, when);
}

absl::StatusOr<double> Run::ValidationLoss(int64_t step) {
  const std::string when = absl::StrCat("after step ", step, ", evaluating");
  const int64_t batch = spec_.samples_per_step();
  const int64_t end = std::min(validation_->samples_per_epoch(), batch * settings_.eval_iters.value_or(100));
  Evaluation total;
  for (int64_t position = 0; position < end; position += batch) {
    EP_RETURN_IF_ERROR(peers_.Agree(
        validation_->FillWithoutRepeats(position + spec_.FirstSampleOf(peers_.rank()), trainer_->batch()),
        when));
    const Evaluation part = trainer_->Evaluate(when);
    total = {total.loss_sum + part.loss_sum, total.targets + part.targets};
  }
  return total.loss_sum / static_cast<double>(total.targets);
}

}  // namespace eagerpipe
