#include "launch/flag_table.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "models/config.h"

namespace eagerpipe {
namespace {

constexpr double kMostSteps = 1e10, kBelowOne = 0.9999999;

std::vector<Flag> BatchFlags() {
  return {
      {"seq-length", &Settings::seq_length,
       "Tokens in a sample (default: 2048, or the model's limit if lower)", 1, 1 << 20},
      {"micro-batch-size", &Settings::micro_batch_size, "Samples in a micro-batch", 1, 1 << 20},
      {"micro-batches", &Settings::micro_batches, "Micro-batches in a step (default: 16)", 1, 1 << 20},
      {"global-batch-size", &Settings::global_batch_size, "Samples in a step, in place of --micro-batches",
       1},
      {"train-iters", &Settings::train_iters,
       "Steps in all (default: one epoch; 100 on random tokens). For bench, timed steps of each variant "
       "(default: 5)",
       1, kMostSteps},
      {"epochs", &Settings::epochs, "Passes over the data, in place of --train-iters", 1e-9, 1e6},
  };
}

std::vector<Flag> OptimizerFlags() {
  return {
      {"lr", &Settings::lr, "The peak learning rate", 0, 1e30},
      {"min-lr", &Settings::min_lr, "Where the decay ends (default: a tenth of --lr)", 0, 1e30},
      Choice({"lr-decay-style", &Settings::lr_decay_style, "The shape of the decay"},
             {"constant", "linear", "cosine"}),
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

std::vector<Flag> OutputFlags() {
  return {
      {"output-dir", &Settings::output_dir, "Where the run's records go (default: a new folder under runs/)"},
      Only(kBench | kPlan, {"json", &Settings::json, "Print JSON in place of tables"}),
      {"v", &Settings::verbosity, "Debug logs: 1 for set-up, 2 for every job and transfer", 0, 9},
      {"vmodule", &Settings::vmodule, "Debug logs by source file, as in executor=2"},
      {"log-dir", &Settings::log_dir, "Write debug logs to a file per rank here, not to standard error"},
  };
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
  static const std::vector<FlagTopic> topics = {
      {"Planning", PlanFlags()},
      {"Model",
       {{"model", &Settings::model,
         "A Hugging Face folder (its weights), a config.json (random weights), or a preset: " +
             absl::StrJoin(PresetNames(), ", ")}}},
      {"Data", DataFlags()},
      {"Batch", BatchFlags()},
      {"Pipeline", PipelineFlags()},
      {"Device", DeviceFlags()},
      {"AdamW", OptimizerFlags()},
      {"Output", OutputFlags()},
  };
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
