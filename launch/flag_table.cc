#include "launch/flag_table.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "models/config.h"
#include "runtime/device_model.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

constexpr double kMostSteps = 1e10, kBelowOne = 0.9999999;

Flag Choice(Flag flag, std::vector<std::string> choices) {
  flag.choices = std::move(choices);
  return flag;
}

Flag Only(int commands, Flag flag) {
  flag.commands = commands;
  return flag;
}

std::vector<Flag> DataFlags() {
  return {
      {"data-path", &Settings::data_path,
       "Megatron token files by prefix, or text files read as bytes; commas separate several"},
      Choice({"data-format", &Settings::data_format, "How to read --data-path; auto goes by its name"},
             {"auto", "text", "megatron"}),
      {"mock-data", &Settings::mock_data, "Use random tokens; bench does so without --data-path"},
      {"shuffle", &Settings::shuffle, "Take each epoch's samples in an order drawn from --seed"},
  };
}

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

std::vector<Flag> PipelineFlags() {
  return {
      {"schedule", &Settings::schedule,
       absl::StrJoin(ScheduleNames(), ", ") + " (default: eager1f1b). bench takes a list (default: all)"},
      {"send-recv-overlap", &Settings::send_recv_overlap,
       "Order transfers by events; false is the stream-sync baseline (default: true; bench runs both)"},
      {"layer-split", &Settings::layer_split,
       "Blocks on each stage, in halves, as in 5,5,4.5,1.5 (default: the fastest that fits)"},
      {"memory-limit-gib", &Settings::memory_limit_gib,
       "The most that one rank's arena may take (default: what is free)", 1e-6, 1e6},
  };
}

std::vector<Flag> DeviceFlags() {
  return {
      Choice({"device", &Settings::device, "auto takes the CPU only where there is no NVIDIA GPU"},
             {"auto", "cuda", "cpu"}),
      Choice({"precision", &Settings::precision,
              "Of weights and activations (default: bf16 on a GPU, fp32 on the CPU)"},
             {"fp32", "bf16"}),
      Choice({"link", &Settings::link, "What carries transfers (default: nccl on GPUs, mpi on the CPU)"},
             {"nccl", "mpi"}),
      {"share-gpu", &Settings::share_gpu, "Allow several ranks on one GPU"},
      {"recompute", &Settings::recompute,
       "Keep only each layer's input, and run it again in the backward pass"},
      {"deterministic", &Settings::deterministic,
       "Give the same bits under every schedule, split and number of ranks"},
      {"seed", &Settings::seed, "For random weights, shuffling and random tokens", 0, 9e18},
      {"timeout-s", &Settings::timeout_s, "End the run when a rank makes no progress for this long", 0.01,
       1e7},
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

std::vector<Flag> PlanFlags() {
  return {
      Only(kPlan, {"ranks", &Settings::ranks, "How many ranks the run has", 1, kMaxRanks}),
      Only(kPlan, Choice({"gpu", &Settings::gpu, "The GPU to predict for"}, GpuNames())),
      Only(kPlan,
           {"gpus-per-host", &Settings::gpus_per_host, "Beyond this, transfers cross a 200 Gb/s network", 1}),
      Only(kPlan,
           {"costs", &Settings::costs, "F,I,W,LATENCY: use these times for every stage, and no model"}),
  };
}

}  // namespace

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
