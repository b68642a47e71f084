#include "launch/flags/flag_table.h"

#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "models/families/registry.h"
#include "models/layers/tuning.h"

namespace eagerpipe {
namespace {

constexpr double kMostSteps = 1e10, kBelowOne = 0.9999999;

std::vector<Flag> TuningFlags() {
  return {
      {"lora-rank", &Settings::lora_rank, "Freeze the model, and train LoRA adapters of this rank", 1,
       kMaxLoraRank},
      {"lora-alpha", &Settings::lora_alpha,
       "An adapter's output is scaled by this over the rank (default: the rank)", 1e-9, kMaxLoraAlpha},
      {"lora-targets", &Settings::lora_targets,
       "The matrices that get adapters, as in q_proj,v_proj (default: all in the blocks)"},
      {"lora-adapter", &Settings::lora_adapter, "A PEFT folder, whose adapters the run starts from"},
      {"freeze", &Settings::freeze,
       "Parameters that do not train, as in embedding,blocks.[0-7]; with LoRA, those that get no adapter"},
  };
}

std::vector<Flag> ContextFlags() {
  return {
      Choice({"rope-type", &Settings::rope_type, "rope keeps the model's own; yarn extends its context"},
             {"rope", "yarn"}),
      {"rotary-scaling-factor", &Settings::rotary_scaling_factor,
       "With yarn: how many times longer the context becomes", 1, 1e6},
      {"original-max-position-embeddings", &Settings::original_max_position_embeddings,
       "With yarn: the context that the model was trained on (default: its config's)", 1, 1 << 30},
  };
}

std::vector<Flag> BalancingFlags() {
  return {
      {"moe-aux-loss-coeff", &Settings::moe_aux_loss_coeff,
       "The weight of each layer's load-balancing loss (default: from random weights 0.01, or 0.0001 beside "
       "a router bias; from trained weights 0)",
       0, 1e3},
      {"moe-router-bias-update-rate", &Settings::moe_router_bias_update_rate,
       "How far a step moves a router's bias towards an even load (default: from random weights 0.001; from "
       "trained weights 0)",
       0, 1},
  };
}

std::vector<Flag> BatchFlags() {
  return {
      {"seq-length", &Settings::seq_length,
       "Tokens in a sample (default: 2048, or the model's limit if lower)", 1, 1 << 20},
      {"micro-batch-size", &Settings::micro_batch_size, "Samples in a micro-batch", 1, 1 << 20},
      {"micro-batches", &Settings::micro_batches,
       "Micro-batches in a step on each data-parallel rank (default: 16)", 1, 1 << 20},
      {"global-batch-size", &Settings::global_batch_size,
       "Samples in a step, over all data-parallel ranks, in place of --micro-batches", 1},
      {"train-iters", &Settings::train_iters,
       "Steps in all (default: one epoch; 100 on random tokens). For bench, timed steps of each case "
       "(default: 5)",
       0, kMostSteps},
      {"epochs", &Settings::epochs, "Passes over the data, in place of --train-iters", 1e-9, 1e6},
  };
}

std::vector<Flag> OptimizerFlags() {
  return {
      {"lr", &Settings::lr, "The peak learning rate", 0, 1e30},
      {"min-lr", &Settings::min_lr, "Where the decay ends (default: a tenth of --lr)", 0, 1e30},
      Choice({"lr-decay-style", &Settings::lr_decay_style,
              "The shape of the decay; wsd stays at --lr, and then decays in a line"},
             {"constant", "linear", "cosine", "wsd"}),
      {"lr-wsd-decay-iters", &Settings::lr_wsd_decay_iters,
       "The steps of wsd's decay (default: a tenth of --lr-decay-iters)", 1, kMostSteps},
      {"lr-warmup-iters", &Settings::lr_warmup_iters, "Steps of linear warm-up (default: 0)", 0, kMostSteps},
      {"lr-warmup-fraction", &Settings::lr_warmup_fraction, "The warm-up as a share of --lr-decay-iters", 0,
       1},
      {"lr-decay-iters", &Settings::lr_decay_iters, "The step at which the decay ends (default: the last)", 1,
       kMostSteps},
      {"weight-decay", &Settings::weight_decay, "Of matrices and embeddings, not vectors", 0, 1e6},
      {"adam-beta1", &Settings::adam_beta1, "Decay of the mean gradient", 0, kBelowOne},
      {"adam-beta2", &Settings::adam_beta2, "Decay of the mean squared gradient", 0, kBelowOne},
      {"adam-eps", &Settings::adam_eps, "Added to the update's denominator", 1e-30, 1},
      {"clip-grad", &Settings::clip_grad, "The largest global gradient norm; 0 is off", 0, 1e30},
  };
}

std::vector<Flag> CheckpointFlags() {
  return {
      {"save", &Settings::save,
       "A folder for checkpoints, which all ranks share. A run saves at its end, and on SIGTERM, SIGUSR1 or "
       "SIGINT, after which it exits with code 75"},
      {"save-interval", &Settings::save_interval, "Also save every this many steps", 1, kMostSteps},
      {"save-interval-mins", &Settings::save_interval_mins,
       "Also save when this long has passed since the last save (default: 30, without --save-interval)", 0,
       1e9},
      {"keep-checkpoints", &Settings::keep_checkpoints,
       "How many of the newest to keep; a run that continues keeps its number", 1},
      {"load", &Settings::load,
       "A folder of checkpoints, for its newest good one, or one checkpoint. It may be empty if it is also "
       "--save. Once --save holds a run that began from it, that run continues"},
      {"finetune", &Settings::finetune, "Take only the weights from --load, and start at step 1"},
      {"reset-data", &Settings::reset_data,
       "Keep the weights, Adam's state and the step of --load, and take new data or a new --seq-length from "
       "the start"},
      {"export", &Settings::export_dir,
       "Write the final weights as a Hugging Face folder, with the data's tokenizer and chat template. LoRA "
       "adapters are merged in"},
      {"export-adapter", &Settings::export_adapter, "Write the final LoRA adapters as a PEFT folder"},
      Choice({"export-dtype", &Settings::export_dtype,
              "The export's weights (default: those that the run computed with, or fp32 if the source's "
              "were; for adapters, fp32)"},
             {"fp32", "bf16", "fp16"}),
      {"exit-interval", &Settings::exit_interval, "Save and stop at the next multiple of this step", 1,
       kMostSteps},
      {"exit-duration-in-mins", &Settings::exit_duration_in_mins,
       "Save and exit with code 75 after the step in which this time runs out", 0, 1e9},
      {"eval-interval", &Settings::eval_interval,
       "Steps between validation losses (default: only before the first step and after the last)", 1,
       kMostSteps},
      {"eval-iters", &Settings::eval_iters,
       "The most batches in a validation loss, always the first of the data; 0 for none (default: 100)"},
  };
}

std::vector<Flag> ProfilingFlags() {
  return {
      {"profile-step-start", &Settings::profile_step_start,
       "The first step in trace.json (default: the third that the run takes)", 0, kMostSteps},
      {"profile-step-end", &Settings::profile_step_end, "The last step in it (default: two after the first)",
       1, kMostSteps},
      {"monitor", &Settings::monitor,
       "A JSON file that chooses tensors to watch; it may be edited while the run goes on"},
  };
}

std::vector<Flag> OutputFlags() {
  return {
      {"output-dir", &Settings::output_dir, "Where the run's records go (default: a new folder under runs/)"},
      Only(kReport, {"output-dir", &Settings::output_dir,
                     "Where report.html goes (default: the run's folder; for several, the current one)"}),
      Only(kBench | kPlan, {"json", &Settings::json, "Print JSON in place of tables"}),
      {"tensorboard-dir", &Settings::tensorboard_dir,
       "Where TensorBoard's scalars go (default: --output-dir)"},
      {"log-interval", &Settings::log_interval, "Steps between progress lines (default: as suits the output)",
       1, kMostSteps},
      {"v", &Settings::verbosity,
       "Debug logs: 1 for set-up and the plan, 2 for every job and transfer, 3 for every wait", 0, 9},
      {"vmodule", &Settings::vmodule, "Debug logs by source file, as in executor=2"},
      {"log-dir", &Settings::log_dir, "Write debug logs to a file per rank here, not to standard error"},
  };
}

// `check` and `export` borrow a few of `train`'s flags.
std::vector<FlagTopic> LendFlags(std::vector<FlagTopic> topics) {
  const std::set<std::string> logging = {"v", "vmodule", "log-dir"},
                              for_export = {"export", "export-adapter", "export-dtype"};
  const std::set<std::string> for_check = {"device",    "precision", "link",
                                           "share-gpu", "timeout-s", "output-dir"};
  for (FlagTopic& topic : topics) {
    for (Flag& flag : topic.flags) {
      if (flag.commands == kReport) continue;
      if (logging.contains(flag.name) || for_check.contains(flag.name)) flag.commands |= kCheck;
      if (logging.contains(flag.name) || for_export.contains(flag.name)) flag.commands |= kExport;
    }
  }
  return topics;
}

}  // namespace

Flag Choice(Flag flag, std::vector<std::string> choices) {
  flag.choices = std::move(choices);
  return flag;
}

Flag Only(int commands, Flag flag) {
  flag.commands = commands;
  return flag;
}

const std::vector<FlagTopic>& FlagTopics() {
  static const std::vector<FlagTopic> topics = LendFlags({
      {"Planning", PlanFlags()},
      {"Model",
       {{"model", &Settings::model,
         "A Hugging Face folder or a downloaded model's org/name (its weights); or, with random weights, a "
         "config.json or a preset: " +
             absl::StrJoin(PresetNames(), ", ")},
        Only(kExport, {"model", &Settings::model,
                       "A Hugging Face folder or org/name, whose tokenizer goes with a checkpoint that has "
                       "none; or the base model of one with frozen weights, if that has moved"})}},
      {"LoRA and frozen parameters", TuningFlags()},
      {"Mixtures of experts; a run that continues keeps these", BalancingFlags(), kEval},
      {"A longer context", ContextFlags()},
      {"Data", DataFlags()},
      {"Batch", BatchFlags()},
      {"Pipeline", PipelineFlags()},
      {"Scale", ScaleFlags()},
      {"Device", DeviceFlags()},
      {"AdamW", OptimizerFlags(), kEval},
      {"Checkpoints and evaluation", CheckpointFlags(), kBench | kEval},
      {"The checkpoint",
       {Only(kEval | kExport, {"load", &Settings::load,
                               "A folder of checkpoints, for its newest good one, or one checkpoint"})}},
      {"Profiling and monitoring", ProfilingFlags(), kBench | kPlan | kEval},
      {"Output", OutputFlags()},
      {"A model by its shape, as in Megatron-LM; with --model, they must agree", ShapeFlags()},
      {"Megatron-LM's other spellings; docs/megatron.md has all its flags", MegatronFlags()},
  });
  return topics;
}

std::vector<const Flag*> FlagsOf(Command command) {
  std::vector<const Flag*> flags;
  for (const FlagTopic& topic : FlagTopics()) {
    for (const Flag& flag : topic.flags) {
      if ((flag.commands & command) != 0) flags.push_back(&flag);
    }
  }
  return flags;
}

}  // namespace eagerpipe
