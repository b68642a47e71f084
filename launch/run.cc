#include "launch/run.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/device/status.h"
#include "launch/console.h"
#include "launch/data_options.h"
#include "launch/describe.h"
#include "launch/flag_parser.h"
#include "launch/flag_table.h"
#include "launch/pipeline_setup.h"
#include "launch/resolve.h"
#include "models/work.h"
#include "runtime/checkpoint/hf_import.h"
#include "runtime/layer_split.h"

namespace eagerpipe {

absl::Status Run::Prepare() {
  EP_RETURN_IF_ERROR(CheckSameSettings());
  std::optional<DeviceKind> kind;
  if (settings_.device != "auto") kind = settings_.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  EP_ASSIGN_OR_RETURN(cluster_, JoinCluster(peers_, kind, settings_.share_gpu));
  EP_RETURN_IF_ERROR(peers_.Agree(PrepareLocally()));
  const std::vector<std::string> sizes =
      peers_.Gather(absl::StrCat(dataset_->samples_per_epoch()), "while starting");
  if (std::ranges::count(sizes, sizes[0]) != peers_.size()) {
    return Invalid("the ranks see different files at --data-path; give every host the same data");
  }
  EP_ASSIGN_OR_RETURN(layout_, ChooseLayout(settings_, spec_, cluster_, peers_));
  return absl::OkStatus();
}

absl::Status Run::CheckSameSettings() {
  const std::vector<std::string> texts = peers_.Gather(FlagFileText(command_, settings_), "while starting");
  const std::vector<std::string> first = absl::StrSplit(texts[0], '\n');
  for (int rank = 1; rank < peers_.size(); ++rank) {
    const std::vector<std::string> other = absl::StrSplit(texts[rank], '\n');
    const auto [mine, theirs] = std::ranges::mismatch(first, other);
    if (mine == first.end()) continue;
    return Invalid("all ranks need the same flags, but rank 0 has '%s' where rank %d has '%s'", *mine, rank,
                   *theirs);
  }
  return absl::OkStatus();
}

absl::Status Run::PrepareLocally() {
  const DeviceInfo& first_device = cluster_.ranks[0].device;
  EP_ASSIGN_OR_RETURN(model_, ResolveModel(settings_));
  EP_ASSIGN_OR_RETURN(spec_, ResolveRunSpec(command_, settings_, model_.config, peers_.size(),
                                            first_device.kind, NcclUsesOnlySockets(cluster_.ranks)));
  EP_ASSIGN_OR_RETURN(dataset_, OpenDataset(command_, settings_, model_, spec_));
  return absl::OkStatus();
}

std::string Run::Link() const { return LinkName(settings_, cluster_.device->info().kind); }

absl::Status Run::Start() {
  if (is_first_rank() && !settings_.json) Print(StartUpText());
  TrainerOptions options{.seed = static_cast<uint64_t>(settings_.seed),

                         .adam = {settings_.adam_beta1, settings_.adam_beta2, settings_.adam_eps,
                                  settings_.weight_decay, settings_.clip_grad}};
  if (model_.folder) options.load_weights = HfLoader(*model_.folder, layout_.table);
  EP_ASSIGN_OR_RETURN(options.transport, ChooseTransport(settings_, spec_, cluster_, peers_));
  EP_ASSIGN_OR_RETURN(trainer_, Trainer::Create(spec_, layout_, options, peers_, *cluster_.device));
  return peers_.Agree(is_first_rank() ? OpenOutput() : absl::OkStatus());
}

absl::Status Run::OpenOutput() {
  EP_ASSIGN_OR_RETURN(output_, OutputFolder::Create(settings_.output_dir));
  if (!settings_.json) {
    const auto& earlier = output_->earlier_run();
    Print(absl::StrCat("Records go to ", output_->path().string(),
                       earlier ? "; an earlier run's were moved to " + earlier->string() : "", "\n\n"));
  }
  return output_->Write("run.flags", FlagFileText(command_, settings_));
}

std::string Run::StartUpText() const {
  std::string text = DescribeRun(*settings_.model, model_.folder.has_value(), spec_);
  if (dataset_->files().empty()) {
    text += "Data      random tokens\n";
  } else {
    absl::StrAppendFormat(&text, "Data      %s: %s samples an epoch%s\n", *settings_.data_path,
                          WithCommas(static_cast<double>(dataset_->samples_per_epoch())),
                          settings_.shuffle ? ", shuffled" : "");
  }
  if (peers_.size() > 1) absl::StrAppend(&text, "Link      ", Link(), "\n");

  std::vector<std::vector<std::string>> rows = {{"rank", "host", "device", "uuid", "layers", "memory"}};
  for (int rank = 0; rank < peers_.size(); ++rank) {
    const Placement& placement = cluster_.ranks[rank];
    rows.push_back({absl::StrCat(rank), placement.host, placement.device.name,
                    placement.device.uuid.empty() ? "-" : placement.device.uuid,
                    DescribeLayers(spec_, layout_, rank), FormatBytes(layout_.ArenaBytes(rank))});
  }
  return text + "\n" + FormatTable(rows) + "\n";
}

absl::Status Run::LoadBatch(int64_t step, absl::Status earlier) {
  const std::string when = absl::StrCat("before step ", step);
  peers_.watchdog().Report(when + ", reading data");
  earlier.Update(dataset_->Fill((step - 1) * spec_.samples_per_step(), trainer_->batch()));
  return peers_.Agree(earlier, when);
}

std::vector<RankReport> Run::GatherReports(const std::vector<StepTiming>& steps, int variant) {
  const Device& device = *cluster_.device;
  const RankReport mine{MedianStep(steps), layout_.memory[peers_.rank()][variant].total(),
                        spec_.device == DeviceKind::kCuda ? device.TotalBytes() - device.FreeBytes() : 0};
  std::vector<RankReport> reports;
  for (const std::string& bytes : peers_.Gather(PackValues(std::span(&mine, 1)), "after the last step")) {
    reports.push_back(UnpackValues<RankReport>(bytes)[0]);
  }
  return reports;
}

absl::Status Run::WriteJson(const std::string& name, const nlohmann::ordered_json& json) {
  return peers_.Agree(is_first_rank() ? output_->Write(name, JsonText(json, 2)) : absl::OkStatus(),
                      "after the last step");
}

double Run::TokensPerSecond(double step_ms) const {
  return static_cast<double>(spec_.tokens_per_step()) * 1e3 / step_ms;
}

std::optional<double> Run::Mfu(double tokens_per_s) const {
  double peak = 0;
  for (const MemoryRoom& gpu : RoomsOf(cluster_.ranks)) {
    const DeviceModel* model = RecogniseGpu(cluster_.ranks[gpu.ranks[0]].device);
    if (model == nullptr) return std::nullopt;
    peak += model->PeakFlops(spec_.dtype);
  }
  return tokens_per_s * TrainingFlopsPerToken(spec_.model, spec_.seq) / peak;
}

nlohmann::ordered_json Run::SettingsJson() const {
  nlohmann::ordered_json json;
  for (const Flag* flag : FlagsOf(command_)) {
    nlohmann::ordered_json& entry = json[absl::StrReplaceAll(flag->name, {{"-", "_"}})];
    if (const auto value = flag->Get(settings_))
      std::visit([&](const auto& typed) { entry = typed; }, *value);
  }
  // What the defaults came to.
  json["seq_length"] = spec_.seq;
  json["micro_batches"] = spec_.micro_batches;
  json["global_batch_size"] = spec_.samples_per_step();
  json["layer_split"] = SplitOfCuts(layout_.staging.cuts);
  json["device"] = spec_.device == DeviceKind::kCuda ? "cuda" : "cpu";
  json["precision"] = PrecisionName(spec_);
  json["link"] = Link();
  if (command_ == kTrain) {
    json["schedule"] = spec_.variants[0].schedule;
    json["send_recv_overlap"] = spec_.variants[0].overlap;
  }
  return json;
}

nlohmann::ordered_json Run::RanksJson(const std::vector<RankReport>& reports) const {
  auto ranks = nlohmann::ordered_json::array();
  for (int rank = 0; rank < peers_.size(); ++rank) {
    const Placement& placement = cluster_.ranks[rank];
    const StepTiming& timing = reports[rank].timing;
    nlohmann::ordered_json json = {{"rank", rank},
                                   {"host", placement.host},
                                   {"device", placement.device.name},
                                   {"peak_memory_bytes", reports[rank].peak_memory_bytes},
                                   {"step_ms", timing.step_ms},
                                   {"compute_ms", timing.compute_ms},
                                   {"exposed_comm_ms", timing.exposed_comm_ms},
                                   {"idle_ms", timing.idle_ms},
                                   {"hidden_comm_ms", timing.hidden_comm_ms}};
    if (spec_.device == DeviceKind::kCuda) {
      json["uuid"] = placement.device.uuid;
      json["device_memory_bytes"] = reports[rank].device_memory_bytes;
    }
    ranks.push_back(std::move(json));
  }
  return ranks;
}

}  // namespace eagerpipe
