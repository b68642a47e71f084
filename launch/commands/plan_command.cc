#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "launch/commands/commands.h"
#include "launch/console/console.h"
#include "launch/console/describe.h"
#include "launch/console/grid_table.h"
#include "launch/console/timeline_drawing.h"
#include "launch/flags/plan_options.h"
#include "launch/flags/resolve.h"
#include "models/layers/work.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/engine/cluster.h"
#include "runtime/planner/layer_split.h"
#include "runtime/train/run_records.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

std::string SplitText(const Layout& layout) { return absl::StrJoin(SplitOfCuts(layout.staging.cuts), ","); }

nlohmann::ordered_json PlanJson(const Settings& settings, const Prediction& prediction) {
  nlohmann::ordered_json json = {{"makespan", prediction.timeline.makespan},
                                 {"bubble", prediction.timeline.bubble}};
  if (const std::optional<Layout>& layout = prediction.layout) {
    json.update({{"layer_split", SplitOfCuts(layout->staging.cuts)},
                 {"recompute", layout->staging.recompute},
                 {"fits", prediction.fits.ok()},
                 {"data_parallel_size", prediction.spec->dp_size},
                 {"tensor_parallel_size", prediction.spec->tp_size}});
  }
  if (!prediction.assumptions.empty()) json["assumptions"] = prediction.assumptions;
  if (!settings.costs)
    json.update({{"step_ms", prediction.timeline.step}, {"tokens_per_s", prediction.TokensPerSecond()}});
  for (int rank = 0; rank < prediction.schedule.ranks(); ++rank) {
    std::vector<std::string> jobs(prediction.schedule.jobs[rank].size());
    std::ranges::transform(prediction.schedule.jobs[rank], jobs.begin(),
                           [](const Job& job) { return ToString(job); });
    json["ranks"].push_back({{"jobs", jobs},
                             {"peak_live_micro_batches", PeakLiveMicroBatches(prediction.plan, rank)},
                             {"memory_bytes", prediction.layout ? prediction.layout->ArenaBytes(rank) : 0}});
  }
  return json;
}

std::string MemoryTable(const RunSpec& spec, const Layout& layout) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "layers", "weights", "optimizer", "activations", "messages", "scratch", "arena", "libraries"}};
  for (int rank = 0; rank < spec.pp_size; ++rank) {
    const MemoryUse& use = layout.memory[rank][0];
    rows.push_back({absl::StrCat(rank), DescribeLayers(spec, layout, rank)});
    for (const int64_t bytes : {use.weights, use.optimizer, use.activations, use.messages, use.scratch,
                                use.total(), PredictBytesOutsideArena(spec)})
      rows.back().push_back(FormatBytes(bytes));
  }
  return FormatTable(rows);
}

std::vector<std::string> ComparisonRow(const Settings& settings, const Prediction& prediction) {
  int live = 0;
  for (int rank = 0; rank < prediction.schedule.ranks(); ++rank) {
    live = std::max(live, PeakLiveMicroBatches(prediction.plan, rank));
  }
  std::vector<std::string> row = {*settings.schedule, absl::StrCat(prediction.schedule.stages()),
                                  absl::StrFormat("%.1f", prediction.timeline.step),
                                  absl::StrFormat("%.1f%%", 100 * prediction.timeline.bubble),
                                  absl::StrCat(live)};
  if (!settings.costs)
    row.insert(row.end(),
               {WithCommas(prediction.TokensPerSecond()), FormatBytes(prediction.layout->FullestArenaBytes()),
                prediction.fits.ok() ? "yes" : "no"});
  return row;
}

// Schedules that these flags rule out, by the length of --layer-split for one, are left out. So is
// `auto` where its search would take more than seconds.
std::string ComparisonTable(Settings settings, const Schedule& planned) {
  constexpr int kMostRankMicroBatchesForAuto = 4096;
  const bool searches = planned.ranks() * planned.micro_batches <= kMostRankMicroBatchesForAuto;
  std::vector<std::vector<std::string>> rows = {
      {"schedule", "stages", settings.costs ? "makespan" : "step ms", "bubble", "most live"}};
  if (!settings.costs) rows[0].insert(rows[0].end(), {"tokens/s", "fullest rank", "fits"});
  for (const std::string& name : AllSchedules()) {
    if (name == "auto" && !searches) continue;
    settings.schedule = name;
    const absl::StatusOr<Prediction> prediction = Predict(settings, /*explain_misfit=*/false);
    if (prediction.ok()) rows.push_back(ComparisonRow(settings, *prediction));
  }
  return FormatTable(rows) +
         (searches ? "" : "--schedule auto searches for a faster one, which takes a while at this size.\n");
}

// The tensor- and data-parallel collectives of a step, on the rank that has the most of each.
std::string CollectivesText(const Prediction& prediction) {
  const RunSpec& spec = *prediction.spec;
  const Staging& staging = prediction.layout->staging;
  std::vector<int64_t> in_jobs(spec.pp_size);
  for (int layer = 0; layer < spec.model.layers(); ++layer) {
    const int stage = StageOfLayer(staging.cuts, layer);
    const LayerWork work = WorkOfLayer(spec.model, spec.micro_batch(), layer);
    const int again = staging.recompute[stage] ? work.recompute.collectives : 0;
    in_jobs[staging.stage_rank[stage]] +=
        int64_t{spec.micro_batches} *
        (work.forward.collectives + again + work.input_grad.collectives + work.weight_grad.collectives);
  }
  std::vector<double> reduce_ms(spec.pp_size);
  double after_last_job = 0;
  for (size_t id = 0; id < prediction.plan.transfers.size(); ++id) {
    const Transfer& transfer = prediction.plan.transfers[id];
    const Span& span = prediction.timeline.transfers[id];
    if (!transfer.is_grad_reduce()) continue;
    reduce_ms[transfer.from] += span.end - span.start;
    after_last_job = std::max(
        after_last_job, span.end - prediction.timeline.jobs[0].front().start - prediction.timeline.makespan);
  }
  std::string text;
  if (spec.tp_size > 1) {
    absl::StrAppendFormat(&text, "A rank's jobs hold up to %s tensor-parallel collectives of %s\n",
                          WithCommas(static_cast<double>(std::ranges::max(in_jobs))),
                          FormatBytes(spec.message_bytes() * spec.tp_size));
  }
  if (spec.dp_size > 1) {
    absl::StrAppendFormat(&text,
                          "A rank's gradient reduce-scatters take up to %.1f ms, and the last ends %.1f ms "
                          "after the last job\n",
                          std::ranges::max(reduce_ms), after_last_job);
  }
  return text;
}

std::string PlanText(const Settings& settings, const Prediction& prediction) {
  std::string text;
  if (prediction.spec) {
    absl::StrAppend(&text,
                    DescribeRun(*settings.model, ResolveModel(settings)->folder ? "pretrained" : "random",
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
        prediction.timeline.step, WithCommas(prediction.TokensPerSecond()));
  }
  absl::StrAppendFormat(&text, ", bubble %.1f%%\n", 100 * prediction.timeline.bubble);
  if (!settings.costs) text += CollectivesText(prediction);
  if (!prediction.assumptions.empty())
    absl::StrAppend(&text, "It assumes:\n", Wrap(prediction.assumptions, 2));
  return settings.schedule ? text : text + "\n" + ComparisonTable(settings, prediction.schedule);
}

absl::Status Show(const Settings& settings, const Prediction& prediction, const Settings& asked,
                  const std::vector<RankedGrid>& grids) {
  const auto write = [](const std::string& path, const std::string& text) {
    return (std::ofstream(path) << text).flush() ? absl::OkStatus()
                                                 : Invalid("cannot write %s: %s", path, std::strerror(errno));
  };
  if (settings.svg)
    EP_RETURN_IF_ERROR(write(*settings.svg, TimelineSvg(prediction.plan, prediction.timeline)));
  if (settings.csv) EP_RETURN_IF_ERROR(write(*settings.csv, ScheduleCsv(prediction.schedule)));
  if (settings.json) {
    nlohmann::ordered_json json = PlanJson(settings, prediction);
    if (!grids.empty()) json["grids"] = GridsJson(grids);
    Print(JsonText(json, -1));
    return absl::OkStatus();
  }
  if (settings.data_parallel_size != asked.data_parallel_size)
    Print("There are more ranks than layers, so this is the plan of the best grid:\n" + AddedFlags(grids[0]) +
          "\n\n");
  Print(PlanText(settings, prediction) +
        (grids.size() > 1 ? "\n" + GridTable(grids, asked.global_batch_size.has_value()) : ""));
  return absl::OkStatus();
}

bool LeavesGridOpen(const Settings& settings) {
  return settings.ranks && settings.model && !settings.costs && !settings.schedule && !settings.layer_split &&
         !settings.data_parallel_size && !settings.tensor_parallel_size;
}

}  // namespace

absl::Status PlanCommand(const Settings& settings, Peers& peers) {
  std::vector<RankedGrid> grids;
  Settings shown = settings;
  if (LeavesGridOpen(settings)) {
    EP_ASSIGN_OR_RETURN(const ModelSource model, ResolveModel(settings));
    grids = RankGrids(settings, model.config);
    if (*settings.ranks > model.config.layers() && !grids.empty()) shown = WithRankedGrid(settings, grids[0]);
  }
  EP_ASSIGN_OR_RETURN(const Prediction prediction, Predict(shown, /*explain_misfit=*/true));
  EP_RETURN_IF_ERROR(
      peers.Agree(peers.rank() == 0 ? Show(shown, prediction, settings, grids) : absl::OkStatus()));
  return prediction.fits;
}

}  // namespace eagerpipe
