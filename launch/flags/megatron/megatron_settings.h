#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace eagerpipe {

// Megatron-LM's flags that say in other terms what one of ours does. Translation empties them, so that no
// other code and no record has to know them.
struct MegatronSettings {
  std::optional<int> pipeline_model_parallel_size, tensor_model_parallel_size;
  std::optional<int> num_layers_per_virtual_pipeline_stage, num_virtual_stages_per_pipeline_rank;
  std::optional<bool> no_overlap_p2p_communication;

  std::optional<bool> bf16, deterministic_mode, use_rotary_position_embeddings;
  std::optional<std::string> fp8_format, recompute_granularity;
  std::optional<double> distributed_timeout_minutes;

  std::optional<std::string> train_data_path, vocab_file, tokenizer_model;
  std::optional<int64_t> train_samples, lr_decay_samples, lr_warmup_samples, lr_wsd_decay_samples;
};

}  // namespace eagerpipe
