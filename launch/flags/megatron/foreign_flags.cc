#include "launch/flags/megatron/foreign_flags.h"

#include <fnmatch.h>

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

struct ForeignRule {
  const char* names;                 // globs, between spaces
  const char* refusal = nullptr;     // without one, they have no effect
  const char* harmless_values = "";  // with which they have none either
  bool (*is_harmless)(const Settings&, const std::string& value) = nullptr;
};

bool IsSameValue(const std::string& first, const std::string& second) {
  double one = 0, other = 0;
  return absl::SimpleAtod(first, &one) && absl::SimpleAtod(second, &other)
             ? one == other
             : absl::EqualsIgnoreCase(first, second);
}

// The first that matches holds. docs/megatron.md lists them all.
const std::vector<ForeignRule>& ForeignRules() {
  static const std::vector<ForeignRule> rules = {
      // What every run does, in effect.
      {"use-distributed-optimizer sequence-parallel use-flash-attn use-mcore-models overlap-grad-reduce "
       "accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32 calculate-per-token-loss "
       "apply-layernorm-1p no-position-embedding recompute-activations exit-signal-handler "
       "use-checkpoint-args override-opt-param-scheduler profile"},
      // Choices of kernel, rounding, memory or communication.
      {"attention-backend transformer-impl *-fusion cross-entropy-fusion-impl no-persist-layer-norm "
       "*apply-query-key-layer-scaling grad-reduce-in-bf16 fp8-amax-* fp8-margin fp8-interval "
       "fp8-param-gather recompute-method recompute-num-layers recompute-modules "
       "distribute-saved-activations "
       "overlap-param-gather* overlap-p2p-* *tp-comm-* ddp-* no-align-* "
       "no-async-tensor-model-parallel-allreduce distributed-backend use-tp-pp-dp-mapping cp-comm-type "
       "account-for-*-in-pipeline-split decoder-*-pipeline-num-layers defer-embedding-wgrad-compute "
       "wgrad-deferral-limit *cuda-graph* te-rng-tracker *manual-gc* empty-unused-memory-level "
       "use-cpu-initialization no-initialization no-check-for-nan-in-loss-and-grad rerun-mode"},
      {"moe-grouped-gemm moe-use-legacy-grouped-gemm moe-token-dispatcher-type moe-enable-deepep "
       "moe-router-dtype "
       "moe-shared-expert-overlap moe-layer-recompute moe-per-layer-logging"},
      // How it reads data, and writes checkpoints and logs.
      {"tokenizer-type merge-file tiktoken-* legacy-tokenizer trust-remote-code data-cache-path data-impl "
       "test-data-path num-workers num-dataset-builder-threads no-mmap-bin-files "
       "no-create-attention-mask-in-dataloader ckpt-format *ckpt-fully-parallel-* "
       "ckpt-assume-constant-structure dist-ckpt-* use-dist-ckpt auto-detect-ckpt-format async-save "
       "no-save-optim no-save-rng no-load-rng log-throughput log-progress log-params-norm "
       "log-num-zeros-in-grad log-energy log-straggler *log-*-to-tensorboard tensorboard-log-interval "
       "tensorboard-queue-size timing-log-* logging-level no-barrier-with-level-1-timing wandb-* "
       "*one-logger* "
       "use-pytorch-profiler profile-ranks"},

      {"attention-dropout hidden-dropout lora-dropout", "there is no dropout; give 0", "0"},
      {"context-parallel-size", "there is no context parallelism; give 1, and use --sequence-slices", "1"},
      {"expert-tensor-parallel-size", "experts are cut as other layers are; give the tensor-parallel size",
       "",
       [](const Settings& settings, const std::string& value) {
         return IsSameValue(value, absl::StrCat(settings.tensor_parallel_size.value_or(1)));
       }},
      {"expert-model-parallel-size",
       "a layer's experts stay on its stage, so give 1, and those ranks to the pipeline", "1"},
      {"moe-router-load-balancing-type", "give aux_loss; --moe-aux-loss-coeff 0 turns it off", "aux_loss"},
      {"moe-z-loss-coeff moe-input-jitter-eps", "routers have no z-loss and no jitter; give 0", "0"},
      {"moe-layer-freq", "for dense layers between the experts, give --model", "1"},
      {"moe-router-score-function", "for another router, give --model", "softmax"},
      {"optimizer", "the optimizer is AdamW", "adam"},
      {"weight-decay-incr-style start-weight-decay end-weight-decay", "weight decay is constant", "constant"},
      {"lr-warmup-init", "the warm-up starts from 0", "0"},
      {"lr-wsd-decay-style", "wsd decays in a line; give linear", "linear"},
      {"fp8-recipe", "FP8 has one scale for each tensor, from earlier steps; give delayed", "delayed"},
      {"dataloader-type", "each pass takes every sample once", "single cyclic"},
      {"vocab-extra-ids", "count them in --vocab-size", "0"},
      {"no-load-optim", "only --finetune leaves Adam's state behind", "",
       [](const Settings& settings, const std::string&) { return settings.finetune || !settings.load; }},
      {"exit-on-missing-checkpoint", "a --load that is also --save may be empty; give two folders", "",
       [](const Settings& settings, const std::string&) {
         return !settings.load || settings.load != settings.save;
       }},
      {"reset-position-ids", "positions restart only with --reset-attention-mask", "",
       [](const Settings& settings, const std::string&) {
         return settings.reset_attention_mask.value_or(false);
       }},

      {"fp16 fp16-lm-cross-entropy *loss-scale* hysteresis", "there is no FP16 or loss scaling; use --bf16"},
      {"fp32-residual-connection no-fp8-wgrad first-last-layers-bf16 num-layers-at-*-in-bf16 fp4-* "
       "use-precision-aware-optimizer",
       "a run has one --precision"},
      {"rampup-batch-size", "the batch is constant; a run may resume with another --global-batch-size"},
      {"decoupled-lr decoupled-min-lr", "all parameters have one learning rate"},
      {"eod-mask-loss", "the loss counts every token of a document"},
      {"moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-token-drop-policy",
       "no token is dropped"},
      {"squared-relu quick-geglu rotary-interleaved multi-latent-attention mtp-* no-rope-freq "
       "window-attn-skip-freq apply-residual-connection-post-layernorm init-method-xavier-uniform "
       "embedding-init-method-std spec moe-*",
       "flags cannot build such a model; see docs/models.md for what --model can"},
      {"use-*-fsdp* optimizer-cpu-offload cpu-offloading-num-layers",
       "nothing is offloaded, and of a data-parallel copy only the optimizer is sharded"},
      {"pipeline-model-parallel-layout", "use --layer-split"},
      {"pretrained-checkpoint", "use --model, or --load with --finetune"},
      {"use-checkpoint-opt-param-scheduler", "give the rate's flags as they were"},
      {"data-args-path per-split-data-args-path", "put --data-path in a --flagfile"},
      {"skip-train", "use eagerpipe eval"},
      {"nproc-per-node nnodes node-rank master-addr master-port rdzv-*",
       "that is torchrun's; mpirun or srun starts the ranks"},
      {"lora-r lora-dim lora-target-modules target-modules", "use --lora-rank and --lora-targets"},
      {"learning-rate", "use --lr"},
      {"batch-size", "use --micro-batch-size or --global-batch-size"},
  };
  return rules;
}

template <typename Predicate>
bool AnyWordOf(const char* words, const Predicate& holds) {
  const std::vector<std::string> each = absl::StrSplit(words, ' ', absl::SkipEmpty());
  return std::ranges::any_of(each, holds);
}

const ForeignRule* FindForeignRule(const std::string& name) {
  for (const ForeignRule& rule : ForeignRules()) {
    if (AnyWordOf(rule.names,
                  [&](const std::string& glob) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; }))
      return &rule;
  }
  return nullptr;
}

}  // namespace

bool IsForeignFlag(const std::string& name) { return FindForeignRule(name) != nullptr; }

absl::Status CheckHasNoEffect(const std::string& name, const std::string& value, const Settings& settings) {
  const ForeignRule& rule = *FindForeignRule(name);
  if (rule.refusal == nullptr || (rule.is_harmless != nullptr && rule.is_harmless(settings, value)) ||
      AnyWordOf(rule.harmless_values, [&](const std::string& word) { return IsSameValue(word, value); }))
    return absl::OkStatus();
  return Invalid("--%s%s%s is not supported: %s", name, value.empty() ? "" : " ", value, rule.refusal);
}

}  // namespace eagerpipe
