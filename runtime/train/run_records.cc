#include "runtime/train/run_records.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/planner/layer_split.h"

namespace eagerpipe {

std::vector<RankReport> GatherReports(Run& run, int plan_index, int64_t warm_up) {
  const Device& device = run.device();
  const Profiler& profiler = run.profiler();
  const int pp_rank = run.spec().grid().PlaceOf(run.peers().rank()).pp_rank;
  const MemoryUse& memory = run.layout().memory[pp_rank][plan_index];
  const RankReport mine{MedianStep(profiler.Timings(plan_index, warm_up)),
                        memory.total(),
                        run.spec().device == DeviceKind::kCuda ? device.TotalBytes() - device.FreeBytes() : 0,
                        memory,
                        profiler.cost(),
                        run.event_ms()};
  const std::string when = absl::StrCat("after step ", profiler.Latest(plan_index).step);
  std::vector<RankReport> reports;
  for (const std::string& bytes : run.peers().Gather(PackValues(std::span(&mine, 1)), when)) {
    reports.push_back(UnpackValues<RankReport>(bytes)[0]);
  }
  return reports;
}

nlohmann::ordered_json SettingsJson(const Run& run) {
  nlohmann::ordered_json json = run.options().settings;
  json["layer_split"] = SplitOfCuts(run.layout().staging.cuts);
  json["sequence_slices"] = run.spec().slices;
  if (run.spec().schedule.is_default) json["schedule"] = run.spec().schedule.name;
  return json;
}

nlohmann::ordered_json RankJson(const Run& run, int rank, const MemoryUse& memory) {
  const Placement& placement = run.cluster().ranks[rank];
  const GridPlace place = run.spec().grid().PlaceOf(rank);
  nlohmann::ordered_json json = {{"rank", rank},
                                 {"host", placement.host},
                                 {"device", placement.device.name},
                                 {"data_rank", place.dp.index},
                                 {"pipeline_rank", place.pp_rank},
                                 {"tensor_rank", place.tp.index},
                                 {"layers", DescribeLayers(run.spec(), run.layout(), place.pp_rank)},
                                 {"peak_memory_bytes", memory.total()}};
  json["memory_bytes"] = {{"weights", memory.weights},
                          {"optimizer", memory.optimizer},
                          {"activations", memory.activations},
                          {"messages", memory.messages},
                          {"scratch", memory.scratch}};
  if (run.spec().device == DeviceKind::kCuda) {
    json["uuid"] = placement.device.uuid;
    json["attention"] = run.setup().attention_names[rank];
    if (!run.setup().experts_names.empty()) json["experts"] = run.setup().experts_names[rank];
  }
  return json;
}

nlohmann::ordered_json RanksJson(const Run& run, const std::vector<RankReport>& reports) {
  auto ranks = nlohmann::ordered_json::array();
  for (int rank = 0; rank < run.peers().size(); ++rank) {
    const RankReport& report = reports[rank];
    nlohmann::ordered_json json = RankJson(run, rank, report.memory);
    AddTiming(report.timing, json);
    const auto steps = static_cast<double>(report.profiler.steps);
    json["breakdown_cost_ms"] = {
        {"between_steps", report.profiler.between_steps_ms / steps},
        {"beside_update", report.profiler.beside_update_ms / steps},
        {"events", static_cast<double>(report.profiler.events) * report.event_ms / steps}};
    if (run.spec().device == DeviceKind::kCuda) json["device_memory_bytes"] = report.device_memory_bytes;
    ranks.push_back(std::move(json));
  }
  return ranks;
}

nlohmann::ordered_json CaseJson(const Run& run, int plan_index, const std::vector<RankReport>& reports) {
  const double step_ms = reports[0].timing.step_ms;
  nlohmann::ordered_json json = {{"label", LabelOf(run.spec().Schedules()[plan_index])},
                                 {"step_ms", step_ms},
                                 {"tokens_per_s", run.TokensPerSecond(step_ms)},
                                 {"layer_split", SplitOfCuts(run.layout().staging.cuts)},
                                 {"ranks", RanksJson(run, reports)}};
  if (const std::optional<double> mfu = run.Mfu(run.TokensPerSecond(step_ms))) json["mfu"] = *mfu;
  return json;
}

std::string PrecisionName(const RunSpec& spec) {
  if (spec.fp8) return "fp8";
  return spec.dtype == DType::kF32 ? "fp32" : "bf16";
}

const char* RecomputeText(Recompute mode) {
  return mode == Recompute::kAllButAttention ? "recomputed but for attention" : "recomputed";
}

std::string DescribeLayers(const RunSpec& spec, const Layout& layout, int rank) {
  const std::vector<double> split = SplitOfCuts(layout.staging.cuts);
  std::vector<std::string> parts;
  for (int stage = 0; stage < std::ssize(split); ++stage) {
    if (layout.plans[0].stage_rank[stage] != rank) continue;
    if (layout.staging.cuts[stage] == 0) parts.emplace_back("embedding");
    if (split[stage] > 0)
      parts.push_back(absl::StrFormat("%g block%s", split[stage], split[stage] == 1 ? "" : "s"));
    if (layout.staging.cuts[stage + 1] == spec.model.layers()) parts.emplace_back("head");
    if (const Recompute mode = layout.staging.recompute[stage];
        mode != spec.recompute_mode() && !parts.empty())
      absl::StrAppend(&parts.back(), " (", RecomputeText(mode), ")");
  }
  return parts.empty() ? "none" : absl::StrJoin(parts, " + ");
}

}  // namespace eagerpipe
