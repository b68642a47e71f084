#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "launch/commands/commands.h"
#include "launch/commands/plan_inputs.h"
#include "launch/console/console.h"
#include "launch/console/describe.h"
#include "launch/console/grid_table.h"
#include "launch/console/plan_answer.h"
#include "launch/console/timeline_drawing.h"
#include "launch/flags/data_options.h"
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
                                 {"bubble", prediction.timeline.bubble},
                                 {"sequence_slices", prediction.plan.slices}};
  if (const std::optional<Layout>& layout = prediction.layout) {
    for (const Recompute mode : layout->staging.recompute) {
      json["recompute"].push_back(mode != Recompute::kNothing);
      json["keep_attention"].push_back(mode == Recompute::kAllButAttention);
    }
    json.update({{"layer_split", SplitOfCuts(layout->staging.cuts)},
                 {"schedule", prediction.spec->schedule.name},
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
    json["ranks"].push_back(
        {{"jobs", jobs},
         {"peak_live_micro_batches", PeakLiveMicroBatches(prediction.plan, rank)},
         {"memory_bytes", prediction.layout ? prediction.layout->ArenaBytes(rank) : 0},
         {"activation_bytes", prediction.layout ? prediction.layout->memory[rank][0].activations : 0}});
  }
  return json;
}

std::string MemoryTable(const RunSpec& spec, const Layout& layout) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "layers", "weights", "optimizer", "activations", "messages", "scratch", "arena", "libraries"}};
  for (int rank = 0; rank < spec.pp_size; ++rank) {
    const MemoryUse use = std::ranges::max(layout.memory[rank], {}, &MemoryUse::total);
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
  const int slices = prediction.plan.slices;
  const bool chose_slices = slices != settings.sequence_slices.value_or(1);
  std::vector<std::string> row = {
      *settings.schedule + (chose_slices ? absl::StrFormat(", %d slices", slices) : ""),
      absl::StrCat(prediction.schedule.stages()), absl::StrFormat("%.1f", prediction.timeline.step),
      absl::StrFormat("%.1f%%", 100 * prediction.timeline.bubble), absl::StrCat(live)};
  if (!settings.costs)
    row.insert(row.end(),
               {WithCommas(prediction.TokensPerSecond()), FormatBytes(prediction.layout->FullestArenaBytes()),
                prediction.fits.ok() ? "yes" : "no"});
  return row;
}

// Schedules that these flags rule out, by the length of --layer-split for one, are left out. So is
// `auto` where its search would take more than seconds.
std::string ComparisonTable(Settings settings, const std::optional<PlanInputs>& inputs,
                            const Schedule& planned) {
  constexpr int kMostRankMicroBatchesForAuto = 4096;
  const bool searches = planned.ranks() * planned.units() <= kMostRankMicroBatchesForAuto;
  std::vector<std::vector<std::string>> rows = {
      {"schedule", "stages", settings.costs ? "makespan" : "step ms", "bubble", "most live"}};
  if (!settings.costs) rows[0].insert(rows[0].end(), {"tokens/s", "fullest rank", "fits"});
  for (const std::string& name : AllSchedules()) {
    if (name == "auto" && !searches) continue;
    settings.schedule = name;
    const absl::StatusOr<Prediction> prediction = Predict(settings, inputs, /*explain_misfit=*/false);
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
    const int again = staging.recompute[stage] != Recompute::kNothing ? work.recompute.collectives : 0;
    in_jobs[staging.stage_rank[stage]] +=
        spec.units() *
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

std::string SourceOfTimes(const Settings& settings) {
  return settings.costs_from.value_or(settings.device == "cpu" ? "a model of one core"
                                                               : "the " + settings.gpu + "'s data sheet");
}

std::string RunText(const Settings& settings, const PlanInputs& inputs, const RunSpec& spec) {
  return DescribeRun(settings.model.value_or("the checkpoint's"),
                     inputs.is_pretrained ? "pretrained" : "random", spec);
}

std::string DetailText(const Settings& settings, const std::optional<PlanInputs>& inputs,
                       const Prediction& prediction) {
  std::string text;
  if (inputs) {
    absl::StrAppend(&text, RunText(settings, *inputs, *prediction.spec), "Split     ",
                    SplitText(*prediction.layout), "\n\n", MemoryTable(*prediction.spec, *prediction.layout),
                    "\n");
  }
  absl::StrAppend(&text, "rank  F forward, B backward, I input gradient, W weight gradient, . idle\n",
                  TimelineText(prediction.plan, prediction.timeline), "\n");
  if (settings.costs) {
    absl::StrAppendFormat(&text, "Makespan %g", prediction.timeline.makespan);
  } else {
    absl::StrAppendFormat(&text, "Predicted from %s: %.1f ms a step, %s tokens/s", SourceOfTimes(settings),
                          prediction.timeline.step, WithCommas(prediction.TokensPerSecond()));
  }
  absl::StrAppendFormat(&text, ", bubble %.1f%%\n", 100 * prediction.timeline.bubble);
  if (!settings.costs) text += CollectivesText(prediction);
  if (!prediction.assumptions.empty())
    absl::StrAppend(&text, "It assumes:\n", Wrap(prediction.assumptions, 2));
  return settings.schedule ? text : text + "\n" + ComparisonTable(settings, inputs, prediction.schedule);
}

absl::Status WriteFiles(const Settings& settings, const Prediction& prediction) {
  const auto write = [](const std::string& path, const std::string& text) {
    return (std::ofstream(path) << text).flush() ? absl::OkStatus()
                                                 : Invalid("cannot write %s: %s", path, std::strerror(errno));
  };
  if (settings.svg)
    EP_RETURN_IF_ERROR(write(*settings.svg, TimelineSvg(prediction.plan, prediction.timeline)));
  return settings.csv ? write(*settings.csv, ScheduleCsv(prediction.schedule)) : absl::OkStatus();
}

bool LeavesGridOpen(const Settings& settings) {
  return !settings.costs && !settings.schedule && !settings.layer_split && !settings.data_parallel_size &&
         !settings.tensor_parallel_size;
}

// All that `plan` has found.
struct Findings {
  std::optional<PlanInputs> inputs;
  std::vector<RankedGrid> grids;     // if the flags leave the grid open
  std::optional<PlanAnswer> answer;  // if a model fits
  // One plan in detail, and its flags. With an open grid, only --json, --svg and --csv need it.
  std::optional<Prediction> detail;
  Settings detail_settings;
  absl::Status fits;
};

absl::StatusOr<PlanAnswer> AnswerFor(const Settings& settings, const PlanInputs& inputs,
                                     const RankedGrid& run) {
  PlanAnswer answer{TrainCommandLine(WithRankedGrid(settings, run)), run, TargetMachineOf(settings),
                    settings.train_iters};
  if (inputs.dataset) {
    EP_ASSIGN_OR_RETURN(answer.steps, ResolveLastStep(settings, run.spec, *inputs.dataset, Progress()));
  }
  return answer;
}

// The detail is of the flags as given, which is what `train` would do with them, unless only a grid can run.
absl::Status AddDetailOfOpenGrid(const Settings& settings, Findings& found) {
  if (*settings.ranks <= found.inputs->model.layers()) {
    absl::StatusOr<Prediction> given = Predict(settings, found.inputs, /*explain_misfit=*/false);
    if (given.ok() && (given->fits.ok() || !found.grids[0].fits)) {
      found.detail = *std::move(given);
      return absl::OkStatus();
    }
  }
  found.detail_settings = WithRankedGrid(settings, found.grids[0]);
  EP_ASSIGN_OR_RETURN(found.detail, Predict(found.detail_settings, found.inputs, /*explain_misfit=*/false));
  return absl::OkStatus();
}

absl::StatusOr<Findings> FindPlans(const Settings& settings, Peers& peers) {
  Findings found{.detail_settings = settings};
  if (settings.model || !settings.costs) {
    EP_ASSIGN_OR_RETURN(found.inputs, OpenPlanInputs(settings, peers));
  }
  if (LeavesGridOpen(settings)) found.grids = RankGrids(settings, *found.inputs);
  if (found.grids.empty()) {
    EP_ASSIGN_OR_RETURN(found.detail, Predict(settings, found.inputs, /*explain_misfit=*/true));
    found.fits = found.detail->fits;
  } else {
    if (!found.grids[0].fits) found.fits = NoGridFits(settings, *found.inputs, found.grids[0]);
    if (settings.json || settings.svg || settings.csv)
      EP_RETURN_IF_ERROR(AddDetailOfOpenGrid(settings, found));
  }
  if (found.fits.ok() && !settings.costs) {
    const RankedGrid best = found.grids.empty() ? Summarize(*found.detail) : found.grids[0];
    EP_ASSIGN_OR_RETURN(found.answer, AnswerFor(settings, *found.inputs, best));
  }
  return found;
}

// What the command lacks before it can be a real run.
std::string WhatToAdd(const Settings& settings) {
  std::vector<std::string> parts;
  if (!settings.data_path && !settings.mock_data) parts.emplace_back("--data-path in place of --mock-data");
  if (settings.device != "cpu" && !settings.share_gpu && *settings.ranks > settings.gpus_per_host)
    parts.push_back(absl::StrFormat("mpirun's --host for hosts of %d GPUs", settings.gpus_per_host));
  return parts.empty() ? "" : "To add    " + absl::StrJoin(parts, "; ") + "\n";
}

std::string FindingsText(const Settings& settings, const Findings& found) {
  std::string text;
  if (found.answer) {
    absl::StrAppend(&text, found.grids.empty() ? "This fits" : "The fastest command that fits",
                    ", as predicted from ", SourceOfTimes(settings), ":\n\n", AnswerText(*found.answer),
                    WhatToAdd(settings));
  }
  if (found.answer && !found.grids.empty()) {
    absl::StrAppend(&text, RunText(settings, *found.inputs, found.answer->run.spec), "\n",
                    RunnersUpTable(found.grids, settings.global_batch_size.has_value()),
                    found.detail ? "\nThe files show this plan:"
                                 : "For each rank's memory, the timeline and the assumptions, give plan a "
                                   "grid or a --schedule.",
                    "\n");
  }
  return found.detail ? text + DetailText(found.detail_settings, found.inputs, *found.detail) : text;
}

absl::Status Show(const Settings& settings, const Findings& found) {
  if (found.inputs && !found.inputs->data_error.empty()) {
    absl::FPrintF(
        stderr,
        "Warning: the plan goes by the flags alone, without the data, which may add to its memory: %s\n",
        found.inputs->data_error);
  }
  if (found.answer && !HasFastAttention(found.answer->run.spec, found.answer->machine.device)) {
    absl::FPrintF(
        stderr,
        "Warning: cuDNN cannot train heads of this size on the %s, so the times below do not hold. Attention "
        "would be at least 40 times slower, and from 1,024 tokens train needs --allow-slow-attention\n",
        settings.gpu);
  }
  if (found.detail) EP_RETURN_IF_ERROR(WriteFiles(settings, *found.detail));
  if (!settings.json) {
    Print(FindingsText(settings, found));
    return absl::OkStatus();
  }
  nlohmann::ordered_json json = PlanJson(settings, *found.detail);
  if (!found.grids.empty()) json["grids"] = GridsJson(found.grids);
  if (found.answer) json["best"] = AnswerJson(*found.answer);
  Print(JsonText(json, -1));
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanCommand(const Settings& settings, Peers& peers) {
  if (!settings.ranks) return Invalid("plan needs --ranks, the number of ranks to plan for");
  if (settings.costs && settings.costs_from) return Invalid("give --costs or --costs-from, not both");
  EP_ASSIGN_OR_RETURN(const Findings found, FindPlans(settings, peers));
  EP_RETURN_IF_ERROR(peers.Agree(peers.rank() == 0 ? Show(settings, found) : absl::OkStatus()));
  return found.fits;
}

}  // namespace eagerpipe
