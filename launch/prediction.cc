#include "launch/prediction.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/device/status.h"
#include "launch/resolve.h"
#include "models/json_file.h"
#include "runtime/cluster.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/job_order_search.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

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

absl::StatusOr<MachineCosts> ReadCosts(std::filesystem::path path, const RunSpec& spec) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) path /= "costs.json";
  EP_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::StatusOr<MachineCosts> costs = CostsFromJson(json, spec);
  EP_RETURN_IF_ERROR(WithContext(path.string(), costs.status()));
  return costs;
}

absl::StatusOr<Prediction> PredictModel(const Settings& settings, bool explain_misfit) {
  const int ranks = *settings.ranks;
  const bool on_cpu = settings.device == "cpu";
  const DeviceModel& device = on_cpu ? ClosestModel(DeviceInfo()) : *FindGpuModel(settings.gpu);
  EP_ASSIGN_OR_RETURN(const ModelSource model, ResolveModel(settings));
  EP_ASSIGN_OR_RETURN(const RunSpec spec, ResolveRunSpec(kPlan, settings, model.config, ranks,
                                                         on_cpu ? DeviceKind::kCpu : DeviceKind::kCuda,
                                                         /*over_sockets=*/settings.share_gpu && ranks > 1));
  std::vector<MemoryRoom> rooms;
  for (int rank = 0; rank < spec.ranks && !on_cpu && !settings.memory_limit_gib; ++rank) {
    rooms.push_back({"one " + settings.gpu,
                     {rank},
                     std::llround(device.memory_gib * (1 << 30)) - PredictBytesOutsideArena(spec)});
  }
  rooms = WithMemoryLimit(settings, spec.ranks, std::move(rooms));

  constexpr double kNetworkGbPerSecond = 25;
  const LinkSpeeds speeds = SpeedsOf(spec.grid(), device, settings.gpus_per_host, kNetworkGbPerSecond);
  EP_ASSIGN_OR_RETURN(const MachineCosts machine, settings.costs_from ? ReadCosts(*settings.costs_from, spec)
                                                                      : PredictCosts(spec, device, speeds));
  EP_ASSIGN_OR_RETURN(Layout layout, MakeLayout(spec, machine, rooms));
  Prediction prediction{layout.schedules[0], layout.plans[0], layout.Predict(0), spec};
  if (MostOverfullRoom(layout, rooms) != nullptr)
    prediction.fits = explain_misfit ? CheckFits(spec, layout, rooms) : absl::ResourceExhaustedError("");
  if (!settings.costs_from && !settings.costs)
    prediction.assumptions = DescribeAssumptions(spec, device, speeds);
  prediction.layout = std::move(layout);
  return prediction;
}

// The same times on every stage.
absl::StatusOr<Prediction> PredictSchedule(const Settings& settings, Schedule schedule,
                                           ReceiveTime receive_time) {
  EP_ASSIGN_OR_RETURN(const Costs costs, ParseCosts(*settings.costs, schedule.stages()));
  absl::StatusOr<Plan> plan = Lower(schedule, costs, {receive_time});
  if (!plan.ok()) return WithGrid(plan.status(), schedule);
  EP_ASSIGN_OR_RETURN(Timeline timeline, Simulate(*plan, costs, Rules::kDataFlow));
  return Prediction{std::move(schedule), *std::move(plan), std::move(timeline)};
}

// With no model, `auto` orders jobs alone: more stages would be more work.
absl::StatusOr<Prediction> PredictAuto(const Settings& settings, const ScheduleSize& size,
                                       ReceiveTime receive_time) {
  const int each = settings.stages_per_rank.value_or(1), stages = size.ranks * each;
  EP_RETURN_IF_ERROR(CheckAutoSize(stages, size.micro_batches));
  EP_ASSIGN_OR_RETURN(const Costs costs, ParseCosts(*settings.costs, stages));
  const GreedyRules unlimited{VPlacement(size.ranks, each), size.micro_batches,
                              std::vector(stages, size.micro_batches)};
  EP_ASSIGN_OR_RETURN(Prediction best,
                      PredictSchedule(settings, SearchJobOrder(unlimited, costs), receive_time));
  for (const std::string& name : ScheduleNames()) {
    EP_ASSIGN_OR_RETURN(const Schedule schedule, BuildSchedule(name, {size.ranks, size.micro_batches, each}));
    if (schedule.stages() != stages) continue;
    EP_ASSIGN_OR_RETURN(Prediction named, PredictSchedule(settings, schedule, receive_time));
    if (named.timeline.makespan < best.timeline.makespan) best = std::move(named);
  }
  return best;
}

absl::StatusOr<Prediction> PredictFromCosts(const Settings& settings) {
  EP_ASSIGN_OR_RETURN(const std::vector<Variant> variants, ResolveVariants(kPlan, settings));
  const Variant& variant = variants[0];
  EP_ASSIGN_OR_RETURN(const int micro_batches, ResolveMicroBatches(settings, variant));
  EP_ASSIGN_OR_RETURN(const Grid grid, ResolveGrid(settings, *settings.ranks));
  const RunSpec spec{
      .micro_batches = micro_batches, .ranks = grid.pipeline, .stages_per_rank = settings.stages_per_rank};
  if (variant.is_auto())
    return PredictAuto(settings, {spec.ranks, micro_batches}, spec.ReceiveTimeOf(variant));
  EP_ASSIGN_OR_RETURN(Schedule schedule, ScheduleOf(spec, variant));
  return PredictSchedule(settings, std::move(schedule), spec.ReceiveTimeOf(variant));
}

}  // namespace

int64_t Prediction::FullestArenaBytes() const {
  int64_t bytes = 0;
  for (int rank = 0; rank < spec->ranks; ++rank) bytes = std::max(bytes, layout->ArenaBytes(rank));
  return bytes;
}

absl::StatusOr<Prediction> Predict(const Settings& settings, bool explain_misfit) {
  if (!settings.ranks) return Invalid("plan needs --ranks, the number of ranks to plan for");
  if (settings.costs && settings.costs_from) return Invalid("give --costs or --costs-from, not both");
  if (settings.costs && !settings.model) {
    if (settings.memory_limit_gib)
      return Invalid("--memory-limit-gib needs a --model, since --costs gives no sizes");
    return PredictFromCosts(settings);
  }
  EP_ASSIGN_OR_RETURN(Prediction modelled, PredictModel(settings, explain_misfit));
  if (!settings.costs) return modelled;
  EP_ASSIGN_OR_RETURN(const Prediction timed,
                      PredictSchedule(settings, modelled.schedule, modelled.plan.receive_time));
  modelled.plan = timed.plan;
  modelled.timeline = timed.timeline;
  return modelled;
}

}  // namespace eagerpipe
