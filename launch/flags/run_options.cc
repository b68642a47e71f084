#include "launch/flags/run_options.h"

#include "absl/strings/str_replace.h"
#include "launch/flags/data_options.h"
#include "launch/flags/flag_parser.h"
#include "launch/flags/flag_table.h"
#include "launch/flags/rate_options.h"
#include "launch/flags/resolve.h"
#include "launch/flags/saved_flags.h"
#include "runtime/base/status.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {
namespace {

nlohmann::ordered_json FlagsJson(Command command, const Settings& settings, const RunSpec& spec) {
  nlohmann::ordered_json json;
  for (const Flag* flag : FlagsOf(command)) {
    nlohmann::ordered_json& entry = json[absl::StrReplaceAll(flag->name, {{"-", "_"}})];
    if (const auto value = flag->Get(settings)) std::visit([&](const auto& typed) { entry = typed; }, *value);
  }
  // What the defaults came to.
  json["seq_length"] = spec.seq;
  json["micro_batches"] = spec.micro_batches;
  json["global_batch_size"] = spec.samples_per_step();
  json["data_parallel_size"] = spec.dp_size;
  json["tensor_parallel_size"] = spec.tp_size;
  json["device"] = spec.device == DeviceKind::kCuda ? "cuda" : "cpu";
  json["precision"] = PrecisionName(spec);
  json["link"] = LinkName(settings, spec.device);
  if (command == kTrain) {
    json["schedule"] = spec.schedule.name;
    json["send_recv_overlap"] = spec.schedule.overlap;
  }
  return json;
}

absl::StatusOr<Horizon> FindHorizon(const Settings& settings, const Resume& resume, const Run& run) {
  EP_ASSIGN_OR_RETURN(const int64_t last_step,
                      ResolveLastStep(settings, run.spec(), run.dataset(), resume.start()));
  EP_ASSIGN_OR_RETURN(const LearningRate rate, ResolveLearningRate(settings, resume, run, last_step));
  return Horizon{last_step, rate};
}

}  // namespace

PipelineOptions PipelineOptionsOf(const Settings& settings, DeviceKind device) {
  return {.link = LinkName(settings, device),
          .link_delay_ms = settings.link_delay_ms,
          .allow_slow_attention = settings.allow_slow_attention,
          .memory_limit_bytes = MemoryLimitBytes(settings)};
}

RunOptions RunOptionsOf(Command command, const Settings& settings, const RunSpec& spec) {
  constexpr int kDefaultEvalBatches = 100;
  return {.pipeline = PipelineOptionsOf(settings, spec.device),
          .seed = static_cast<uint64_t>(settings.seed),
          .adam = {settings.adam_beta1, settings.adam_beta2, settings.adam_eps, settings.weight_decay,
                   settings.clip_grad},
          .eval_batches = settings.eval_iters.value_or(kDefaultEvalBatches),
          .output_dir = settings.output_dir,
          .tensorboard_dir = settings.tensorboard_dir,
          .lock_patience = LockPatience(settings),
          .settings = FlagsJson(command, settings, spec),
          .flag_file = FlagFileText(command, settings)};
}

TrainingOptions TrainingOptionsOf(const Settings& settings) {
  constexpr double kDefaultMinutesBetweenSaves = 30;
  return {.find_horizon = [settings](const Resume& resume,
                                     const Run& run) { return FindHorizon(settings, resume, run); },
          .last_step_is_given = settings.train_iters.has_value(),
          .epochs = settings.epochs.value_or(1),
          .eval_interval = settings.eval_interval,
          .save_interval = settings.save_interval,
          .exit_interval = settings.exit_interval,
          .save_interval_mins = settings.save_interval
                                    ? settings.save_interval_mins
                                    : settings.save_interval_mins.value_or(kDefaultMinutesBetweenSaves),
          .checkpoints = {.keep = settings.keep_checkpoints,
                          .export_dir = settings.export_dir,
                          .adapter_dir = settings.export_adapter,
                          .export_dtype = settings.export_dtype,
                          .takes_steps = settings.train_iters != 0,
                          .flags = RecordedFlags(settings)},
          .profiling = {.first_step = settings.profile_step_start,
                        .last_step = settings.profile_step_end,
                        .may_start_after_end = settings.load && !settings.train_iters},
          .monitor_file = settings.monitor};
}

}  // namespace eagerpipe
