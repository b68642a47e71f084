#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launch/flags/megatron/megatron_settings.h"
#include "models/families/megatron_shape.h"

namespace eagerpipe {

// The values are bits, so that a flag can belong to several.
enum Command : uint8_t {
  kTrain = 1,
  kBench = 2,
  kPlan = 4,
  kExport = 8,
  kCheck = 16,
  kReport = 32,
  kEval = 64
};

inline constexpr int64_t kStepsOnMockData = 100;

// The command line, in our own terms. flag_table.cc documents each member; an optional has a default that
// depends on the others.
struct Settings : MegatronShape, MegatronSettings {
  std::optional<std::string> model;

  std::optional<int> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<std::string> lora_targets, lora_adapter, freeze;

  std::string rope_type = "rope";
  std::optional<double> rotary_scaling_factor;
  std::optional<int> original_max_position_embeddings;

  std::optional<double> moe_aux_loss_coeff, moe_router_bias_update_rate;

  std::optional<std::string> data_path;
  std::string data_format = "auto";
  bool mock_data = false;
  bool shuffle = true;
  std::optional<std::string> split, valid_data_path;
  std::optional<bool> reset_attention_mask;

  std::optional<int> seq_length;
  int micro_batch_size = 1;
  std::optional<int> micro_batches, global_batch_size;
  std::optional<int64_t> train_iters;
  std::optional<double> epochs;

  std::optional<std::string> schedule;
  std::optional<bool> send_recv_overlap;
  std::optional<std::string> layer_split;
  std::optional<int> stages_per_rank, sequence_slices;
  std::optional<double> memory_limit_gib;

  std::optional<int> data_parallel_size, tensor_parallel_size;

  std::string device = "auto";
  std::optional<std::string> precision, link;
  double link_delay_ms = 0;
  bool share_gpu = false, recompute = false, keep_attention = false, deterministic = false,
       allow_slow_attention = false;
  int64_t seed = 1234;
  double timeout_s = 600;

  double lr = 3e-4;
  std::optional<double> min_lr;
  std::string lr_decay_style = "cosine";
  std::optional<int64_t> lr_warmup_iters, lr_decay_iters, lr_wsd_decay_iters;
  std::optional<double> lr_warmup_fraction;
  double weight_decay = 0.1, adam_beta1 = 0.9, adam_beta2 = 0.95, adam_eps = 1e-8, clip_grad = 1;

  std::optional<std::string> save, load, export_dir, export_adapter, export_dtype;
  std::optional<int64_t> save_interval, exit_interval, eval_interval;
  int keep_checkpoints = 2;
  bool finetune = false, reset_data = false;
  std::optional<double> save_interval_mins, exit_duration_in_mins;
  std::optional<int> eval_iters;

  std::optional<std::string> output_dir, tensorboard_dir;
  std::optional<int64_t> log_interval;
  std::optional<int64_t> profile_step_start, profile_step_end;
  std::optional<std::string> monitor;
  bool json = false;
  int verbosity = 0;
  std::optional<std::string> vmodule, log_dir;

  std::optional<int> ranks;
  std::string gpu = "h100";
  int gpus_per_host = 8;
  std::optional<std::string> costs;
  std::optional<std::string> costs_from, svg, csv;
  bool compare = false;

  std::vector<std::string> folders;      // the words of `report` that are not flags
  std::set<std::string> given;           // the names of the flags that were set
  std::set<std::string> given_directly;  // those of them that were set outside a flag file
  std::string notice;                    // what became of Megatron-LM's flags, for start-up to print
};

}  // namespace eagerpipe
