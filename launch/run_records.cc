#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "launch/describe.h"
#include "launch/flag_table.h"
#include "launch/resolve.h"
#include "launch/run.h"
#include "models/work.h"
#include "runtime/layer_split.h"

namespace eagerpipe {

std::vector<RankReport> Run::GatherReports(int variant, int64_t warm_up) {
  const Device& device = *cluster_.device;
  const MemoryUse& memory = layout().memory[spec_.grid().PlaceOf(peers_.rank()).pipeline][variant];
  const RankReport mine{MedianStep(profiler_->Timings(variant, warm_up)),
                        memory.total(),
                        spec_.device == DeviceKind::kCuda ? device.TotalBytes() - device.FreeBytes() : 0,
                        memory,
                        profiler_->cost(),
                        event_ms_};
  const std::string when = absl::StrCat("after step ", profiler_->Latest(variant).step);
  std::vector<RankReport> reports;
  for (const std::string& bytes : peers_.Gather(PackValues(std::span(&mine, 1)), when)) {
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
  json["data_parallel_size"] = spec_.replicas;
  json["tensor_parallel_size"] = spec_.tensor_ranks;
  json["layer_split"] = SplitOfCuts(layout().staging.cuts);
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
    const RankReport& report = reports[rank];
    const GridPlace place = spec_.grid().PlaceOf(rank);
    const MemoryUse& memory = report.memory;
    nlohmann::ordered_json json = {{"rank", rank},
                                   {"host", placement.host},
                                   {"device", placement.device.name},
                                   {"data_rank", place.replica.index},
                                   {"pipeline_rank", place.pipeline},
                                   {"tensor_rank", place.tensor.index},
                                   {"layers", DescribeLayers(spec_, layout(), place.pipeline)},
                                   {"peak_memory_bytes", report.peak_memory_bytes}};
    json["memory_bytes"] = {{"weights", memory.weights},
                            {"optimizer", memory.optimizer},
                            {"activations", memory.activations},
                            {"messages", memory.messages},
                            {"scratch", memory.scratch}};
    AddTiming(report.timing, json);
    const auto steps = static_cast<double>(report.profiler.steps);
    json["breakdown_cost_ms"] = {
        {"between_steps", report.profiler.between_steps_ms / steps},
        {"beside_update", report.profiler.beside_update_ms / steps},
        {"events", static_cast<double>(report.profiler.events) * report.event_ms / steps}};
    if (spec_.device == DeviceKind::kCuda) {
      json["uuid"] = placement.device.uuid;
      json["attention"] = setup_.attention_names[rank];
      json["device_memory_bytes"] = report.device_memory_bytes;
    }
    ranks.push_back(std::move(json));
  }
  return ranks;
}

nlohmann::ordered_json Run::CaseJson(int variant, const std::vector<RankReport>& reports) const {
  const double step_ms = reports[0].timing.step_ms;
  nlohmann::ordered_json json = {{"label", LabelOf(spec_.variants[variant])},
                                 {"step_ms", step_ms},
                                 {"tokens_per_s", TokensPerSecond(step_ms)},
                                 {"layer_split", SplitOfCuts(layout().staging.cuts)},
                                 {"ranks", RanksJson(reports)}};
  if (const std::optional<double> mfu = Mfu(TokensPerSecond(step_ms))) json["mfu"] = *mfu;
  return json;
}

ProfiledRun Run::Profiled(int variant) const {
  return {spec_, layout(), cluster_.ranks,
          WithMemoryLimit(settings_, spec_.ranks, RoomsForLayout(cluster_.ranks, spec_)), variant};
}

}  // namespace eagerpipe
