#include "runtime/planner/prediction.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/engine/cluster.h"
#include "runtime/planner/memory_advice.h"
#include "runtime/planner/slice_search.h"
#include "scheduler/builtin_schedules.h"
#include "scheduler/job_order_search.h"
#include "scheduler/lowering.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

// Unless the user named a number of slices, `spec` gets the one that was measured.
absl::StatusOr<MachineCosts> TakeCosts(const nlohmann::json& json, RunSpec& spec) {
  if (std::exchange(spec.slices_are_open, false)) {
    EP_ASSIGN_OR_RETURN(spec.slices, SlicesOfCosts(json));
    EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  }
  return CostsFromJson(json, spec);
}

absl::StatusOr<MachineCosts> ReadCosts(std::filesystem::path path, RunSpec& spec) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) path /= "costs.json";
  EP_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::StatusOr<MachineCosts> costs = TakeCosts(json, spec);
  EP_RETURN_IF_ERROR(WithContext(path.string(), costs.status()));
  return costs;
}

Costs ForStages(const UniformCosts& costs, int stages) {
  return {std::vector(stages, costs.stage), costs.latency};
}

absl::StatusOr<Prediction> LowerAndSimulate(Schedule schedule, const UniformCosts& uniform,
                                            ReceiveTime receive_time) {
  const Costs costs = ForStages(uniform, schedule.stages());
  absl::StatusOr<Plan> plan = Lower(schedule, costs, {receive_time});
  if (!plan.ok()) return WithGrid(plan.status(), schedule);
  EP_ASSIGN_OR_RETURN(Timeline timeline, Simulate(*plan, costs, Rules::kDataFlow));
  return Prediction{std::move(schedule), *std::move(plan), std::move(timeline)};
}

// With no model, `auto` searches the job order alone: at fixed costs a stage, more stages would be more work.
absl::StatusOr<Prediction> PredictAuto(const RunSpec& spec, const UniformCosts& costs,
                                       ReceiveTime receive_time) {
  const int each = spec.stages_per_rank.value_or(1), stages = spec.pp_size * each;
  EP_RETURN_IF_ERROR(CheckAutoSize(stages, spec.micro_batches, spec.slices));
  const GreedyRules unlimited{.stage_rank = VPlacement(spec.pp_size, each),
                              .micro_batches = spec.micro_batches,
                              .live_limit = std::vector(stages, spec.micro_batches * spec.slices),
                              .slices = spec.slices};
  EP_ASSIGN_OR_RETURN(Prediction best, LowerAndSimulate(SearchJobOrder(unlimited, ForStages(costs, stages)),
                                                        costs, receive_time));
  for (const std::string& name : ScheduleNames()) {
    EP_ASSIGN_OR_RETURN(const Schedule schedule,
                        BuildSchedule(name, {spec.pp_size, spec.micro_batches, each, spec.slices}));
    if (schedule.stages() != stages || schedule.slices != spec.slices) continue;
    EP_ASSIGN_OR_RETURN(Prediction named, LowerAndSimulate(schedule, costs, receive_time));
    if (named.timeline.makespan < best.timeline.makespan) best = std::move(named);
  }
  return best;
}

}  // namespace

std::vector<MemoryBudget> BudgetsOn(const TargetMachine& machine, const RunSpec& spec) {
  if (machine.memory_limit_bytes || spec.device == DeviceKind::kCpu)
    return WithMemoryLimit(machine.memory_limit_bytes, spec.pp_size, {});
  const int64_t bytes = std::llround(machine.device.memory_gib * (1 << 30)) - PredictBytesOutsideArena(spec);
  std::vector<MemoryBudget> budgets;
  budgets.reserve(spec.pp_size);
  for (int rank = 0; rank < spec.pp_size; ++rank)
    budgets.push_back({absl::StrCat("one ", machine.device.name), {rank}, bytes});
  return budgets;
}

LinkSpeeds SpeedsOn(const TargetMachine& machine, const RunSpec& spec) {
  constexpr double kNetworkGbPerSecond = 25;
  LinkSpeeds speeds = SpeedsOf(spec.grid(), machine.device, machine.gpus_per_host, kNetworkGbPerSecond);
  if (spec.link_buffers_messages) speeds.pipeline = LinkSpeeds().pipeline;  // they cross sockets
  return speeds;
}

absl::StatusOr<Prediction> PredictRun(RunSpec spec, const TargetMachine& machine, bool explain_misfit) {
  const std::vector<MemoryBudget> budgets = BudgetsOn(machine, spec);
  const LinkSpeeds speeds = SpeedsOn(machine, spec);
  std::optional<MachineCosts> measured;
  if (machine.costs_file) {
    EP_ASSIGN_OR_RETURN(measured, ReadCosts(*machine.costs_file, spec));
  }
  const auto costs_of = [&](const RunSpec& run) {
    return measured ? *measured : PredictCosts(run, machine.device, speeds);
  };
  EP_ASSIGN_OR_RETURN(Layout layout, ChooseSlicesAndLayOut(spec, costs_of, budgets));
  Prediction prediction{layout.schedules[0], layout.plans[0], layout.Predict(0), spec};
  if (MostExceededBudget(layout, budgets) != nullptr)
    prediction.fits = explain_misfit ? CheckFits(spec, layout, budgets) : absl::ResourceExhaustedError("");
  if (!budgets.empty()) prediction.room_bytes = budgets[0].bytes;
  if (!machine.costs_file) prediction.assumptions = DescribeAssumptions(spec, machine.device, speeds);
  prediction.layout = std::move(layout);
  return prediction;
}

absl::StatusOr<Prediction> PredictSchedule(const RunSpec& spec, const UniformCosts& costs) {
  const ReceiveTime receive_time = spec.ReceiveTimeOf(spec.schedule);
  if (spec.schedule.is_auto()) return PredictAuto(spec, costs, receive_time);
  EP_ASSIGN_OR_RETURN(Schedule schedule, ScheduleOf(spec, spec.schedule));
  return LowerAndSimulate(std::move(schedule), costs, receive_time);
}

absl::StatusOr<Prediction> WithUniformCosts(Prediction prediction, const UniformCosts& costs) {
  EP_ASSIGN_OR_RETURN(Prediction timed,
                      LowerAndSimulate(prediction.schedule, costs, prediction.plan.receive_time));
  prediction.plan = std::move(timed.plan);
  prediction.timeline = std::move(timed.timeline);
  prediction.assumptions.clear();
  return prediction;
}

}  // namespace eagerpipe
