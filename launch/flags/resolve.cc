#include "launch/flags/resolve.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/link.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/planner/layer_split.h"
#include "scheduler/registry.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {

namespace {

absl::StatusOr<ScheduleChoice> FindSchedule(const std::string& name) {
  if (!absl::EndsWithIgnoreCase(name, ".csv")) return ScheduleChoice{absl::AsciiStrToLower(name)};
  EP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(name));
  const absl::StatusOr<Schedule> schedule = ParseScheduleCsv(text);
  EP_RETURN_IF_ERROR(WithContext(name, schedule.status()));
  return ScheduleChoice{.name = name, .given = *schedule};
}

}  // namespace

std::vector<std::string> AllSchedules() {
  std::vector<std::string> names = ScheduleNames();
  names.emplace_back("auto");
  return names;
}

absl::StatusOr<Grid> ResolveGrid(const Settings& settings, int ranks) {
  const int dp_size = settings.data_parallel_size.value_or(1),
            tp_size = settings.tensor_parallel_size.value_or(1);
  if (ranks % (dp_size * tp_size) == 0) return Grid{dp_size, ranks / (dp_size * tp_size), tp_size};
  std::vector<int> products;
  for (int product = 1; product <= ranks; ++product) {
    if (ranks % product == 0) products.push_back(product);
  }
  return Invalid(
      "--data-parallel-size %d x --tensor-parallel-size %d does not divide the run's %d rank%s; start a "
      "multiple of %d, or make the product one of %s",
      dp_size, tp_size, ranks, ranks == 1 ? "" : "s", dp_size * tp_size, absl::StrJoin(products, ", "));
}

absl::StatusOr<int> ResolveMicroBatches(const Settings& settings, const ScheduleChoice& choice) {
  if (!settings.global_batch_size)
    return settings.micro_batches.value_or(choice.given ? choice.given->micro_batches : 16);
  const int samples = *settings.global_batch_size, dp_size = settings.data_parallel_size.value_or(1);
  const int64_t unit = int64_t{settings.micro_batch_size} * dp_size;
  const auto count = static_cast<int>(samples / unit);
  if (samples % unit != 0) {
    return Invalid("--global-batch-size %d is not a multiple of --micro-batch-size %d%s", samples,
                   settings.micro_batch_size,
                   dp_size == 1
                       ? ""
                       : absl::StrFormat(" x --data-parallel-size %d, such as %d or %d", dp_size,
                                         std::max(count, 1) * unit, (std::max(count, 1) + 1) * unit));
  }
  if (settings.micro_batches.value_or(count) != count) {
    return Invalid(
        "--global-batch-size %d makes %d micro-batches, but --micro-batches is %d; give one of them", samples,
        count, *settings.micro_batches);
  }
  return count;
}

int SlicesOf(const Settings& settings, const ScheduleChoice& choice) {
  return settings.sequence_slices.value_or(choice.given ? choice.given->slices : 1);
}

absl::StatusOr<std::vector<ScheduleChoice>> ResolveSchedules(Command command, const Settings& settings) {
  std::vector<std::string> names = {settings.schedule.value_or(ScheduleChoice().name)};
  if (command == kBench) names = settings.schedule ? SplitList(*settings.schedule) : AllSchedules();
  std::vector<ScheduleChoice> choices;
  for (const std::string& name : names) {
    EP_ASSIGN_OR_RETURN(ScheduleChoice choice, FindSchedule(name));
    choice.is_default = !settings.schedule && (command == kTrain || command == kPlan);
    for (const bool overlap : {false, true}) {
      choice.overlap = overlap;
      if (settings.send_recv_overlap.value_or(command == kBench ? overlap : true) == overlap)
        choices.push_back(choice);
    }
  }
  if (choices.empty()) return Invalid("--schedule names no schedule");
  return choices;
}

std::string LinkName(const Settings& settings, DeviceKind device) {
  return settings.link.value_or(device == DeviceKind::kCuda ? "nccl" : "mpi");
}

absl::StatusOr<RunSpec> ResolveRunSpec(Command command, const Settings& settings, const ModelConfig& model,
                                       int ranks, DeviceKind device, bool over_sockets) {
  if (device == DeviceKind::kCpu && LinkName(settings, device) != "mpi") {
    return Invalid("--link %s needs GPUs, and this run is on the CPU; use --link mpi", *settings.link);
  }
  if (settings.link_delay_ms > 0 && LinkName(settings, device) != "mpi")
    return Invalid("--link-delay-ms needs --link mpi");
  const std::string precision = settings.precision.value_or(device == DeviceKind::kCuda ? "bf16" : "fp32");
  EP_ASSIGN_OR_RETURN(const Grid grid, ResolveGrid(settings, ranks));
  RunSpec spec{.model = model,
               .seq = settings.seq_length.value_or(std::min(2048, model.max_positions)),
               .micro_batch_size = settings.micro_batch_size,
               .pp_size = grid.pp_size,
               .dp_size = grid.dp_size,
               .tp_size = grid.tp_size,
               .device = device,
               .dtype = precision == "fp32" ? DType::kF32 : DType::kBF16,
               .fp8 = precision == "fp8",
               .recompute = settings.recompute,
               .keep_attention = settings.keep_attention,
               .deterministic = settings.deterministic,
               .stages_per_rank = settings.stages_per_rank};
  EP_ASSIGN_OR_RETURN(const std::vector<ScheduleChoice> choices, ResolveSchedules(command, settings));
  spec.schedule = choices[0];
  spec.more_schedules.assign(choices.begin() + 1, choices.end());
  spec.measures_costs = command == kBench || (command == kTrain && spec.schedule.is_auto());
  EP_ASSIGN_OR_RETURN(spec.micro_batches, ResolveMicroBatches(settings, spec.schedule));
  spec.slices = SlicesOf(settings, spec.schedule);
  spec.slices_are_open =
      !settings.sequence_slices && !spec.schedule.given && (command == kTrain || command == kPlan);
  if (spec.keep_attention && !spec.recompute && !std::ranges::all_of(choices, &ScheduleChoice::is_auto))
    return Invalid("--keep-attention needs --recompute; without that, every activation is kept");
  if (settings.layer_split) {
    EP_ASSIGN_OR_RETURN(spec.layer_split, ParseLayerSplit(*settings.layer_split));
  }
  EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  // Only in a pure pipeline: collectives need one global order of communication, under which a buffered send
  // would wait for its receive after all.
  spec.link_buffers_messages = grid.pp_size == ranks && LinkName(settings, device) == "nccl" &&
                               over_sockets && spec.message_bytes() <= kMaxNcclBufferedBytes;
  return spec;
}

// A trained router is left to the task: no token is dropped and no rank waits, so an uneven load costs
// nothing.
absl::StatusOr<Balancing> ResolveBalancing(const Settings& settings, const ModelConfig& model,
                                           bool from_scratch) {
  const std::vector<ParameterSpec> table = ParameterTable(model);
  const bool bias_moves = std::ranges::any_of(
      table, [](const ParameterSpec& spec) { return spec.is_router_bias && spec.trains; });
  const double rate = settings.moe_router_bias_update_rate.value_or(from_scratch && bias_moves ? 1e-3 : 0);
  if (rate > 0 && !bias_moves) {
    return Invalid("--moe-router-bias-update-rate must be 0: %s",
                   std::ranges::any_of(table, &ParameterSpec::is_router_bias)
                       ? "the routers' biases are frozen"
                       : "this model has no router with a bias");
  }
  if (!HasExperts(model)) {
    if (settings.moe_aux_loss_coeff.value_or(0) == 0) return Balancing();
    return Invalid("--moe-aux-loss-coeff must be 0: this model has no experts");
  }
  return Balancing{settings.moe_aux_loss_coeff.value_or(!from_scratch ? 0 : rate > 0 ? 1e-4 : 1e-2), rate};
}

std::optional<int64_t> MemoryLimitBytes(const Settings& settings) {
  if (!settings.memory_limit_gib) return std::nullopt;
  return static_cast<int64_t>(*settings.memory_limit_gib * (1 << 30));
}

}  // namespace eagerpipe
