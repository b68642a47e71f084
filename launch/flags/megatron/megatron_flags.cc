#include "kernels/expert_arguments.h"
#include "launch/flags/flag_table.h"

namespace eagerpipe {

std::vector<Flag> ShapeFlags() {
  constexpr int kMostWidth = 1 << 20, kMostTokens = 1 << 24;
  return {
      {"num-layers", &Settings::num_layers,
       "Transformer blocks. With it, flags that are left out take Megatron-LM's defaults", 1, 1024},
      {"hidden-size", &Settings::hidden_size, "The width of the residual stream", 1, kMostWidth},
      {"ffn-hidden-size", &Settings::ffn_hidden_size,
       "The MLP's width (default: 4 x --hidden-size; with --swiglu, 8/3 x, down to a multiple of 64)", 1,
       kMostWidth},
      {"num-attention-heads", &Settings::num_attention_heads, "Query heads", 1, 1024},
      {"group-query-attention", &Settings::group_query_attention, "Let query heads share keys and values"},
      {"num-query-groups", &Settings::num_query_groups, "With it, the key and value heads (default: 1)", 1,
       1024},
      {"kv-channels", &Settings::kv_channels, "A head's width (default: --hidden-size over the heads)", 1,
       kMostWidth},
      {"qk-layernorm", &Settings::qk_layernorm, "Normalise each head's query and key"},
      {"window-size", &Settings::window_size, "LEFT,0: a query sees its own key and LEFT before it"},
      {"swiglu", &Settings::swiglu, "A gated MLP with SiLU, in place of GELU"},
      {"disable-bias-linear", &Settings::disable_bias_linear, "No bias in the projections"},
      {"add-qkv-bias", &Settings::add_qkv_bias, "A bias for queries, keys and values all the same"},
      {"num-experts", &Settings::num_experts, "A mixture of this many experts in each MLP's place", 1,
       kMaxExperts},
      {"moe-router-topk", &Settings::moe_router_topk, "The experts that a token takes (default: 2)", 1,
       kMaxExpertsPerToken},
      {"moe-ffn-hidden-size", &Settings::moe_ffn_hidden_size,
       "An expert's width (default: --ffn-hidden-size)", 1, kMostWidth},
      {"moe-router-pre-softmax", &Settings::moe_router_pre_softmax,
       "Do not divide a token's weights by their sum"},
      Choice({"normalization", &Settings::normalization, "The kind of norm (default: layernorm)"},
             {"layernorm", "rmsnorm"}),
      {"norm-epsilon", &Settings::norm_epsilon, "Added to a norm's variance (default: 1e-5)", 1e-30, 1},
      {"init-method-std", &Settings::init_method_std, "Of random weights (default: 0.02)", 0, 1e3},
      Choice({"position-embedding-type", &Settings::position_embedding_type,
              "How positions enter (default: learned_absolute)"},
             {"learned_absolute", "rope"}),
      {"max-position-embeddings", &Settings::max_position_embeddings,
       "The longest sequence (default: --seq-length)", 1, 1 << 30},
      {"rotary-base", &Settings::rotary_base, "RoPE's theta (default: 10000)", 1, 1e30},
      {"rotary-percent", &Settings::rotary_percent, "The share of a head that rotates (default: 1)", 1e-3, 1},
      {"use-rope-scaling", &Settings::use_rope_scaling, "Scale RoPE as Llama 3.1 does"},
      {"rope-scaling-factor", &Settings::rope_scaling_factor, "With it, by how much (default: 8)", 1, 1e9},
      {"rotary-seq-len-interpolation-factor", &Settings::rotary_seq_len_interpolation_factor,
       "Divide every position by this", 1, 1e9},
      {"vocab-size", &Settings::vocab_size, "Tokens, before padding", 1, kMostTokens},
      {"make-vocab-size-divisible-by", &Settings::make_vocab_size_divisible_by,
       "Pad them to a multiple of this x the tensor-parallel size (default: 128)", 1, 1 << 16},
      {"padded-vocab-size", &Settings::padded_vocab_size, "The embedding's rows, in place of that padding", 1,
       kMostTokens},
      {"untie-embeddings-and-output-weights", &Settings::untie_embeddings_and_output_weights,
       "Give the head its own weight"},
  };
}

std::vector<Flag> MegatronFlags() {
  constexpr double kMostSamples = 1e15;
  return {
      {"pipeline-model-parallel-size", &Settings::pipeline_model_parallel_size,
       "Ranks in a pipeline; the data-parallel size follows from the ranks", 1, 1 << 20},
      {"tensor-model-parallel-size", &Settings::tensor_model_parallel_size,
       "--tensor-parallel-size, with pipelines of one rank unless the flag above is given", 1, 1024},
      {"num-virtual-stages-per-pipeline-rank", &Settings::num_virtual_stages_per_pipeline_rank,
       "--schedule interleaved, with this --stages-per-rank", 1, 64},
      {"num-layers-per-virtual-pipeline-stage", &Settings::num_layers_per_virtual_pipeline_stage,
       "The same, by the mean number of blocks in a stage", 1, 1024},
      {"no-overlap-p2p-communication", &Settings::no_overlap_p2p_communication, "--send-recv-overlap=false"},
      {"bf16", &Settings::bf16, "--precision bf16"},
      Choice({"fp8-format", &Settings::fp8_format, "--precision fp8"}, {"hybrid"}),
      Choice({"recompute-granularity", &Settings::recompute_granularity,
              "full is --recompute; fused attention always does what selective does"},
             {"full", "selective"}),
      {"deterministic-mode", &Settings::deterministic_mode, "--deterministic"},
      {"distributed-timeout-minutes", &Settings::distributed_timeout_minutes, "--timeout-s, in minutes", 1,
       1e5},
      {"use-rotary-position-embeddings", &Settings::use_rotary_position_embeddings,
       "--position-embedding-type rope"},
      {"train-data-path", &Settings::train_data_path, "--data-path, all of it for training"},
      {"vocab-file", &Settings::vocab_file, "A vocab.json, which gives --vocab-size"},
      {"tokenizer-model", &Settings::tokenizer_model, "A folder whose tokenizer.json gives --vocab-size"},
      {"train-samples", &Settings::train_samples, "--train-iters, in samples", 1, kMostSamples},
      {"lr-decay-samples", &Settings::lr_decay_samples, "--lr-decay-iters, in samples", 1, kMostSamples},
      {"lr-warmup-samples", &Settings::lr_warmup_samples, "--lr-warmup-iters, in samples", 0, kMostSamples},
      {"lr-wsd-decay-samples", &Settings::lr_wsd_decay_samples, "--lr-wsd-decay-iters, in samples", 1,
       kMostSamples},
  };
}

}  // namespace eagerpipe
