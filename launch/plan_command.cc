#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/describe.h"
#include "launch/prediction.h"
#include "launch/resolve.h"
#include "launch/timeline_drawing.h"
#include "runtime/cluster.h"
#include "runtime/layer_split.h"
#include "runtime/profile/output_folder.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

double PredictedRate(const Prediction& prediction) {
  return static_cast<double>(prediction.spec->tokens_per_step()) * 1e3 / prediction.timeline.step;
}

std::string SplitText(const Layout& layout) { return absl::StrJoin(SplitOfCuts(layout.staging.cuts), ","); }

// Outside the arena, and so outside --memory-limit-gib.
int64_t LibraryBytes(const RunSpec& spec) {
  return spec.device == DeviceKind::kCuda ? kGpuDriverBytes + kGpuLibraryBytes : 0;
}

std::string PlanJson(const Settings& settings, const Prediction& prediction) {
  nlohmann::ordered_json json = {{"makespan", prediction.timeline.makespan},
                                 {"bubble", prediction.timeline.bubble}};
  if (const std::optional<Layout>& layout = prediction.layout) {
    json.update({{"layer_split", SplitOfCuts(layout->staging.cuts)},
                 {"recompute", layout->staging.recompute},
                 {"fits", prediction.fits.ok()}});
  }
  if (!settings.costs)
    json.update({{"step_ms", prediction.timeline.step}, {"tokens_per_s", PredictedRate(prediction)}});
  for (int rank = 0; rank < *settings.ranks; ++rank) {
    std::vector<std::string> jobs(prediction.schedule.jobs[rank].size());
    std::ranges::transform(prediction.schedule.jobs[rank], jobs.begin(),
                           [](const Job& job) { return ToString(job); });
    json["ranks"].push_back({{"jobs", jobs},
                             {"peak_live_micro_batches", PeakLiveMicroBatches(prediction.plan, rank)},
                             {"memory_bytes", prediction.layout ? prediction.layout->ArenaBytes(rank) : 0}});
  }
  return JsonText(json, -1);
}

std::string MemoryTable(const RunSpec& spec, const Layout& layout) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "layers", "weights", "optimizer", "activations", "messages", "scratch", "arena", "libraries"}};
  for (int rank = 0; rank < spec.ranks; ++rank) {
    const MemoryUse& use = layout.memory[rank][0];
    rows.push_back({absl::StrCat(rank), DescribeLayers(spec, layout, rank)});
    for (const int64_t bytes : {use.weights, use.optimizer, use.activations, use.messages, use.scratch,
                                use.total(), LibraryBytes(spec)})
      rows.back().push_back(FormatBytes(bytes));
  }
  return FormatTable(rows);
}

std::vector<std::string> ComparisonRow(const Settings& settings, const Prediction& prediction) {
  int live = 0;
  int64_t bytes = 0;
  for (int rank = 0; rank < *settings.ranks; ++rank) {
    live = std::max(live, PeakLiveMicroBatches(prediction.plan, rank));
    if (prediction.layout) bytes = std::max(bytes, prediction.layout->ArenaBytes(rank));
  }
  std::vector<std::string> row = {*settings.schedule, absl::StrCat(prediction.schedule.stages()),
                                  absl::StrFormat("%.1f", prediction.timeline.step),
                                  absl::StrFormat("%.1f%%", 100 * prediction.timeline.bubble),
                                  absl::StrCat(live)};
  if (!settings.costs)
    row.insert(row.end(), {WithCommas(PredictedRate(prediction)), FormatBytes(bytes),
                           prediction.fits.ok() ? "yes" : "no"});
  return row;
}

// Schedules that these flags rule out, by the length of --layer-split for one, are left out.
std::string ComparisonTable(Settings settings) {
  std::vector<std::vector<std::string>> rows = {
      {"schedule", "stages", settings.costs ? "makespan" : "step ms", "bubble", "most live"}};
  if (!settings.costs) rows[0].insert(rows[0].end(), {"tokens/s", "fullest rank", "fits"});
  for (const std::string& name : AllSchedules()) {
    settings.schedule = name;
    const absl::StatusOr<Prediction> prediction = Predict(settings, /*explain_misfit=*/false);
    if (prediction.ok()) rows.push_back(ComparisonRow(settings, *prediction));
  }
  return FormatTable(rows);
}

std::string PlanText(const Settings& settings, const Prediction& prediction) {
  std::string text;
  if (prediction.spec) {
    std::error_code ignored;
    absl::StrAppend(
        &text,
        DescribeRun(*settings.model,
                    std::filesystem::is_directory(*settings.model, ignored) ? "pretrained" : "random",
                    *prediction.spec),
        "Split     ", SplitText(*prediction.layout), "\n\n",
        MemoryTable(*prediction.spec, *prediction.layout), "\n");
  }
  absl::StrAppend(&text, "rank  F forward, B backward, I input gradient, W weight gradient, . idle\n",
                  TimelineText(prediction.plan, prediction.timeline), "\n");
  if (settings.costs) {
    absl::StrAppendFormat(&text, "Makespan %g", prediction.timeline.makespan);
  } else {
    absl::StrAppendFormat(
        &text, "Predicted from %s: %.1f ms a step, %s tokens/s",
        settings.costs_from.value_or(settings.device == "cpu" ? "a model of one core"
                                                              : "the " + settings.gpu + "'s data sheet"),
        prediction.timeline.step, WithCommas(PredictedRate(prediction)));
  }
  absl::StrAppendFormat(&text, ", bubble %.1f%%\n", 100 * prediction.timeline.bubble);
  return settings.schedule ? text : text + "\n" + ComparisonTable(settings);
}

absl::Status Show(const Settings& settings, const Prediction& prediction) {
  const auto write = [](const std::string& path, const std::string& text) {
    return (std::ofstream(path) << text).flush() ? absl::OkStatus()
                                                 : Invalid("cannot write %s: %s", path, std::strerror(errno));
  };
  if (settings.svg)
    EP_RETURN_IF_ERROR(write(*settings.svg, TimelineSvg(prediction.plan, prediction.timeline)));
  if (settings.csv) EP_RETURN_IF_ERROR(write(*settings.csv, ScheduleCsv(prediction.schedule)));
  Print(settings.json ? PlanJson(settings, prediction) : PlanText(settings, prediction));
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(const Prediction prediction, Predict(settings, /*explain_misfit=*/true));
  EP_RETURN_IF_ERROR(peers.Agree(peers.rank() == 0 ? Show(settings, prediction) : absl::OkStatus()));
  return prediction.fits;
}

}  // namespace eagerpipe
