#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/device/status.h"
#include "launch/commands.h"
#include "launch/console.h"
#include "launch/describe.h"
#include "launch/resolve.h"
#include "runtime/layer_split.h"
#include "runtime/profile/output_folder.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

// A plan and its simulation. With --costs alone there is no model, and so no `spec` or `layout`.
struct Prediction {
  Plan plan;
  Timeline timeline;
  std::optional<RunSpec> spec;
  std::optional<Layout> layout;
  double optimizer_ms = 0;
  absl::Status fits;
};

absl::StatusOr<Costs> ParseCosts(const std::string& text, int stages) {
  constexpr double kLongest = 1e12;
  std::vector<double> times;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    double& time = times.emplace_back();
    if (!absl::SimpleAtod(part, &time) || !(time >= 0 && time <= kLongest)) times.resize(5);
  }
  if (times.size() != 4) {
    return Invalid("--costs '%s': expected four times from 0 to %g, F,I,W,LATENCY, as in 1,1,1,0.5", text,
                   kLongest);
  }
  return Costs{std::vector(stages, StageCost{times[0], times[1], times[2]}), times[3]};
}

double SlowestUpdateMilliseconds(const Layout& layout, const DeviceModel& gpu) {
  const Plan& plan = layout.plans[0];
  std::vector<int64_t> parameters(plan.ranks.size());
  for (const ParameterSpec& spec : layout.table) {
    if (!spec.is_tied_copy)
      parameters[plan.stage_rank[StageOfLayer(layout.cuts, spec.layer)]] += spec.rows * spec.cols;
  }
  return OptimizerMilliseconds(std::ranges::max(parameters), gpu);
}

// Lays the model out, and returns the costs that the GPU's data sheet predicts.
absl::StatusOr<Costs> PredictModel(const Settings& settings, Prediction& prediction) {
  constexpr double kNetworkGbPerSecond = 25, kDriverAndLibrariesGib = 1.25;
  const int ranks = *settings.ranks;
  const DeviceModel& gpu =
      settings.device == "cpu" ? ClosestModel(DeviceInfo()) : *FindGpuModel(settings.gpu);
  std::vector<MemoryRoom> rooms;
  for (int rank = 0; rank < ranks && settings.device != "cpu" && !settings.memory_limit_gib; ++rank) {
    rooms.push_back(
        {"one " + settings.gpu, {rank}, std::llround((gpu.memory_gib - kDriverAndLibrariesGib) * (1 << 30))});
  }
  rooms = WithMemoryLimit(settings, ranks, std::move(rooms));
  EP_ASSIGN_OR_RETURN(const ModelSource model, ResolveModel(settings));
  EP_ASSIGN_OR_RETURN(const RunSpec spec,
                      ResolveRunSpec(kPlan, settings, model.config, ranks,
                                     settings.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda,
                                     /*over_sockets=*/settings.share_gpu && ranks > 1));
  EP_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(spec, gpu, rooms));
  prediction = {.spec = spec,
                .layout = layout,
                .optimizer_ms = SlowestUpdateMilliseconds(layout, gpu),
                .fits = CheckFits(spec, layout, gpu, rooms)};
  prediction.plan = layout.plans[0];
  return Costs{
      layout.stage_costs,
      TransferMilliseconds(spec, ranks > settings.gpus_per_host ? kNetworkGbPerSecond : gpu.link_gb_per_s)};
}

absl::StatusOr<Prediction> Predict(const Settings& settings) {
  if (!settings.ranks) return Invalid("plan needs --ranks, the number of ranks to plan for");
  Prediction prediction;
  Costs costs;
  if (settings.model || !settings.costs) {
    EP_ASSIGN_OR_RETURN(costs, PredictModel(settings, prediction));
  }
  if (settings.costs) {
    EP_ASSIGN_OR_RETURN(const int micro_batches, ResolveMicroBatches(settings));
    EP_ASSIGN_OR_RETURN(const std::vector<Variant> variants, ResolveVariants(kPlan, settings));
    EP_ASSIGN_OR_RETURN(const Schedule schedule,
                        BuildSchedule(variants[0].schedule, *settings.ranks, micro_batches));
    EP_ASSIGN_OR_RETURN(costs, ParseCosts(*settings.costs, schedule.stages()));
    EP_ASSIGN_OR_RETURN(prediction.plan, Lower(schedule, costs, {RunSpec().ReceiveTimeOf(variants[0])}));
  }
  EP_ASSIGN_OR_RETURN(prediction.timeline, Simulate(prediction.plan, costs, Rules::kDataFlow));
  return prediction;
}

std::vector<std::string> JobNames(const RankPlan& rank) {
  std::vector<std::string> names(rank.jobs.size());
  std::ranges::transform(rank.jobs, names.begin(),
                         [](const PlannedJob& planned) { return ToString(planned.job); });
  return names;
}

double StepMilliseconds(const Prediction& prediction) {
  return prediction.timeline.makespan + prediction.optimizer_ms;
}

double PredictedRate(const Prediction& prediction) {
  return static_cast<double>(prediction.spec->tokens_per_step()) * 1e3 / StepMilliseconds(prediction);
}

std::string PlanJson(const Settings& settings, const Prediction& prediction) {
  nlohmann::ordered_json json = {{"makespan", prediction.timeline.makespan},
                                 {"bubble", prediction.timeline.bubble}};
  if (prediction.layout) {
    json["layer_split"] = SplitOfCuts(prediction.layout->cuts);
    json["fits"] = prediction.fits.ok();
  }
  if (!settings.costs)
    json.update({{"step_ms", StepMilliseconds(prediction)}, {"tokens_per_s", PredictedRate(prediction)}});
  for (int rank = 0; rank < *settings.ranks; ++rank) {
    json["ranks"].push_back({{"jobs", JobNames(prediction.plan.ranks[rank])},
                             {"peak_live_micro_batches", PeakLiveMicroBatches(prediction.plan, rank)},
                             {"memory_bytes", prediction.layout ? prediction.layout->ArenaBytes(rank) : 0}});
  }
  return JsonText(json, -1);
}

std::string MemoryTable(const Prediction& prediction) {
  std::vector<std::vector<std::string>> rows = {
      {"rank", "layers", "weights", "optimizer", "activations", "messages", "scratch", "total"}};
  for (int rank = 0; rank < prediction.spec->ranks; ++rank) {
    const MemoryUse& use = prediction.layout->memory[rank][0];
    rows.push_back({absl::StrCat(rank), DescribeLayers(*prediction.spec, *prediction.layout, rank)});
    for (const int64_t bytes :
         {use.weights, use.optimizer, use.activations, use.messages, use.scratch, use.total()}) {
      rows.back().push_back(FormatBytes(bytes));
    }
  }
  return FormatTable(rows);
}

std::string JobTable(const Plan& plan) {
  constexpr size_t kJobsShown = 16;
  std::vector<std::vector<std::string>> rows = {{"rank", "live", "jobs"}};
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    std::vector<std::string> names = JobNames(plan.ranks[rank]);
    if (names.size() > kJobsShown) {
      names[kJobsShown] = absl::StrFormat("and %d more", names.size() - kJobsShown);
      names.resize(kJobsShown + 1);
    }
    rows.push_back({absl::StrCat(rank), absl::StrCat(PeakLiveMicroBatches(plan, rank)),
                    " " + absl::StrJoin(names, " ")});
  }
  return FormatTable(rows);
}

std::string PlanText(const Settings& settings, const Prediction& prediction) {
  std::string text;
  if (prediction.spec) {
    std::error_code ignored;
    absl::StrAppend(&text,
                    DescribeRun(*settings.model, std::filesystem::is_directory(*settings.model, ignored),
                                *prediction.spec),
                    "Split     ", absl::StrJoin(SplitOfCuts(prediction.layout->cuts), ","), "\n\n",
                    MemoryTable(prediction), "\n");
  }
  absl::StrAppend(&text, JobTable(prediction.plan), "\n");
  if (settings.costs) {
    absl::StrAppendFormat(&text, "Makespan %g", prediction.timeline.makespan);
  } else {
    absl::StrAppendFormat(&text, "Predicted on %s: %.1f ms a step, %s tokens/s",
                          settings.device == "cpu" ? "cpu" : settings.gpu, StepMilliseconds(prediction),
                          WithCommas(PredictedRate(prediction)));
  }
  return text + absl::StrFormat(", bubble %.1f%%\n", 100 * prediction.timeline.bubble);
}

}  // namespace

absl::Status PlanCommand(const Settings& settings, Peers& peers) {
  EP_ASSIGN_OR_RETURN(const Prediction prediction, Predict(settings));
  if (peers.rank() == 0)
    Print(settings.json ? PlanJson(settings, prediction) : PlanText(settings, prediction));
  return prediction.fits;
}

}  // namespace eagerpipe
